package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
)

// Password is that of the user "app" on the database servers.
const Password = "s3cret-pw"

// Server is a database server on the sandbox's own loopback, with a database "app".
type Server struct {
	// Driver and DSN are for database/sql; URL is for quench.
	Driver, DSN, URL string
	command          []string
	port             string
	process          *exec.Cmd
}

// PostgresBin is the folder of Debian's PostgreSQL server, or "".
func PostgresBin() string {
	dirs, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(dirs) == 0 {
		return ""
	}
	return filepath.Dir(dirs[len(dirs)-1])
}

// unprivileged prefixes a command so that it does not run as root.
func unprivileged(args ...string) []string {
	if os.Geteuid() != 0 {
		return args
	}
	nobody := fmt.Sprint(Nobody)
	return append([]string{"setpriv", "--reuid", nobody, "--regid", nobody, "--clear-groups"}, args...)
}

// Postgres starts PostgreSQL, with its files beneath dir.
func Postgres(dir string) (*Server, error) {
	data := filepath.Join(dir, "pg")
	url := "postgresql://app:" + Password + "@127.0.0.1/postgres"
	serve := unprivileged(PostgresBin()+"/postgres", "-D", data, "-c", "listen_addresses=127.0.0.1",
		"-c", "unix_socket_directories=", "-c", "fsync=off", "-c", "shared_buffers=16MB")
	s := &Server{Driver: "pgx", DSN: url, URL: url, port: "5432", command: serve}
	install := unprivileged(PostgresBin()+"/initdb", "-D", data, "-U", "app", "--pwfile", data+".pw",
		"-A", "scram-sha-256", "-E", "UTF8", "--no-sync")
	if err := errors.Join(os.WriteFile(data+".pw", []byte(Password), 0o644), run(dir, install...)); err != nil {
		return nil, err
	}
	return s, s.Start()
}

// MariaDB starts MariaDB, with its files beneath dir.
func MariaDB(dir string) (*Server, error) {
	data := filepath.Join(dir, "maria")
	small := []string{
		"--no-defaults", "--datadir=" + data, "--innodb-buffer-pool-size=16M", "--innodb-log-file-size=8M",
	}
	command := func(program string, flags ...string) []string {
		return unprivileged(slices.Concat([]string{program}, small, flags)...)
	}
	serve := command("mariadbd",
		"--bind-address=127.0.0.1", "--socket="+data+".sock", "--skip-name-resolve", "--init-file="+data+".sql")
	s := &Server{
		Driver:  "mysql",
		DSN:     "app:" + Password + "@tcp(127.0.0.1)/app",
		URL:     "mysql://app:" + Password + "@127.0.0.1/app",
		port:    "3306",
		command: serve,
	}
	setup := "CREATE DATABASE IF NOT EXISTS app;\n" +
		"GRANT ALL ON app.* TO app@'127.0.0.1' IDENTIFIED BY '" + Password + "';\n" +
		"GRANT ALL ON *.* TO admin@'127.0.0.1' IDENTIFIED BY '" + Password + "' WITH GRANT OPTION;\n"
	install := command("mariadb-install-db", "--skip-test-db", "--skip-name-resolve")
	if err := errors.Join(os.WriteFile(data+".sql", []byte(setup), 0o644), run(dir, install...)); err != nil {
		return nil, err
	}
	return s, s.Start()
}

// Start starts the server, and returns when it listens.
func (s *Server) Start() error {
	s.process = exec.Command(s.command[0], s.command[1:]...)
	if err := s.process.Start(); err != nil {
		return err
	}
	return AwaitPort("127.0.0.1:" + s.port)
}

// Signal signals the server.
func (s *Server) Signal(signal os.Signal) error { return s.process.Process.Signal(signal) }

// Crash ends the server without letting it say goodbye to its clients.
func (s *Server) Crash() error {
	// PostgreSQL's backends would outlive a KILL, so it gets QUIT, on which it stops as if it had crashed.
	signal := map[string]syscall.Signal{"pgx": syscall.SIGQUIT, "mysql": syscall.SIGKILL}[s.Driver]
	err := s.process.Process.Signal(signal)
	_ = s.process.Wait() // it reports the signal
	return err
}
