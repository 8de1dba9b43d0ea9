package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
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
		"GRANT ALL ON app.* TO app@'127.0.0.1' IDENTIFIED BY '" + Password + "';\n"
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

// Slurm starts a cluster "t" of nodes n1 to nN, which all run in this sandbox,
// and sets SLURM_CONF. extra are further lines of slurm.conf.
func Slurm(dir string, nodes int, extra ...string) error {
	conf := filepath.Join(dir, "slurm.conf")
	lines := append([]string{
		"ClusterName=t", "SlurmctldHost=" + Host + "(127.0.0.1)", "SlurmUser=root",
		"StateSaveLocation=/run/state", "SlurmdSpoolDir=/run/spool-%n", "SlurmdPidFile=/run/slurmd-%n.pid",
		"MailProg=/bin/true", "ProctrackType=proctrack/pgid", "SelectType=select/cons_tres",
		"SelectTypeParameters=CR_CPU", "SlurmdParameters=config_overrides",
		"ReturnToService=2", "MessageTimeout=3", "AuthInfo=cred_expire=5",
		"SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
		"PartitionName=main Nodes=ALL Default=YES", "PartitionName=secret Nodes=ALL Hidden=YES",
	}, extra...)
	for i := 1; i <= nodes; i++ {
		node := fmt.Sprintf("NodeName=n%d NodeHostname=n%[1]d NodeAddr=127.0.0.1 Port=%d CPUs=64", i, 7000+i)
		lines = append(lines, node)
	}
	err := errors.Join(
		Private(dir, nodes),
		syscall.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""),
		os.Setenv("SLURM_CONF", conf),
		os.WriteFile(conf, []byte(strings.Join(lines, "\n")+"\n"), 0o644),
		os.WriteFile(filepath.Join(dir, "cgroup.conf"), []byte("CgroupPlugin=cgroup/v1\n"), 0o644),
		os.Mkdir("/run/munge", 0o755),
		run(dir, "mungekey", "--keyfile=/run/munge/key"),
		run(dir, "munged", "--force",
			"--key-file=/run/munge/key", "--log-file=/run/munge/log", "--seed-file=/run/munge/seed"),
		run(dir, "slurmctld", "-c", "-L", "/run/slurmctld.log"),
	)
	for i := 1; i <= nodes && err == nil; i++ {
		err = run(dir, "slurmd", "-N", fmt.Sprint("n", i), "-L", "/run/slurmd.log")
	}
	for deadline := time.Now().Add(time.Minute); err == nil; time.Sleep(100 * time.Millisecond) {
		idle, _ := exec.Command("sinfo", "-h", "-N", "-p", "main", "-t", "idle", "-o", "%T").Output()
		if strings.Count(string(idle), "idle\n") == nodes {
			break
		}
		if time.Now().After(deadline) {
			err = errors.New("the Slurm nodes did not come up")
		}
	}
	return err
}
