package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// PgBouncer starts a pooler in transaction mode before the server that Postgres has started.
func PgBouncer(dir string) (*Server, error) {
	settings := "[databases]\npostgres = host=127.0.0.1\n[pgbouncer]\nlisten_addr = 127.0.0.1\nunix_socket_dir =\n" +
		"pool_mode = transaction\nmax_client_conn = 4000\nlisten_backlog = 4000\n" +
		"auth_type = plain\nauth_file = " + dir + "/users\n"
	url := "postgresql://app:" + Password + "@127.0.0.1:6432/postgres?sslmode=disable"
	s := &Server{Driver: "pgx", DSN: url, URL: url, port: "6432", command: unprivileged("pgbouncer", dir+"/pooler.ini")}
	return s, errors.Join(
		os.WriteFile(dir+"/users", []byte(`"app" "`+Password+`"`), 0o644),
		os.WriteFile(dir+"/pooler.ini", []byte(settings), 0o644),
		s.Start(),
	)
}

// Standby starts a server that streams from the one that Postgres has started.
func Standby(dir string, primary *Server) (*Server, error) {
	data := filepath.Join(dir, "standby")
	url := strings.Replace(primary.URL, "127.0.0.1", "127.0.0.1:5433", 1)
	s := &Server{Driver: "pgx", DSN: url, URL: url, port: "5433", command: unprivileged(PostgresBin()+"/postgres",
		"-D", data, "-p", "5433", "-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories=")}
	backup := unprivileged(PostgresBin()+"/pg_basebackup", "-d", primary.URL, "-D", data, "-R", "-N", "-c", "fast")
	if err := run(dir, backup...); err != nil {
		return nil, err
	}
	return s, s.Start()
}

// MySQL starts the server in bin, with its files in the folder "mysql" of dir.
func MySQL(dir, bin string) (*Server, error) {
	data := filepath.Join(dir, "mysql")
	small := []string{
		bin + "/mysqld",
		"--no-defaults",
		"--datadir=" + data,
		"--performance-schema=OFF",
		"--skip-log-bin",
	}
	s := &Server{
		Driver: "mysql",
		DSN:    "app:" + Password + "@tcp(127.0.0.1)/app",
		URL:    "mysql://app:" + Password + "@127.0.0.1/app",
		port:   "3306",
		command: unprivileged(append(small, "--bind-address=127.0.0.1", "--mysqlx=OFF",
			"--socket="+data+".sock", "--skip-name-resolve", "--init-file="+data+".sql")...),
	}
	setup := "CREATE DATABASE IF NOT EXISTS app;\nCREATE USER IF NOT EXISTS app@'127.0.0.1' IDENTIFIED BY '" +
		Password + "';\nGRANT ALL ON *.* TO app@'127.0.0.1';\n"
	err := errors.Join(
		os.WriteFile(data+".sql", []byte(setup), 0o644),
		run(dir, unprivileged(append(small, "--initialize-insecure")...)...),
	)
	if err != nil {
		return nil, err
	}
	return s, s.Start()
}
