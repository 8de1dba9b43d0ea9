package sandbox

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Address is the loopback address of node i, counting from 1.
func Address(i int) string { return fmt.Sprintf("127.0.1.%d", i) }

// Private gives the sandbox its own /run, /root and hosts file, with nodes n1
// to nN in it. It must be called as root, inside a sandbox.
func Private(nodes int) error {
	if err := inSandbox(); err != nil {
		return err
	}
	return errors.Join(
		unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"), unix.Mount("tmpfs", "/root", "tmpfs", 0, "mode=700"),
		ownHosts(nodes),
		secondAddress(),
	)
}

func inSandbox() error {
	if host, _ := os.Hostname(); host != Host {
		return errors.New("not inside a sandbox")
	}
	return nil
}

// secondAddress is needed because the C library takes a machine with only 127.0.0.1 to have no IPv4.
func secondAddress() error { return run("/", "ip", "address", "replace", "127.0.0.2/8", "dev", "lo") }

func run(dir string, args ...string) error {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", args[0], err, out)
	}
	return nil
}

// Cluster starts a real sshd for each node, each with its own address, host
// name and process table, and lists them in the file "hosts" of dir. setup[i],
// if given, is a shell command that runs on node i+1 first.
//
// The sandbox itself sees the processes of all nodes, so the head node has a
// process table of its own too. To run a command there, prefix it with head.
func Cluster(dir string, nodes int, setup ...string) (head []string, err error) {
	if err := Private(nodes); err != nil { // What follows would change the machine's own /root and /run.
		return nil, err
	}
	key := filepath.Join(dir, "key")
	server := fmt.Sprintf("HostKey %s\nAuthorizedKeysFile %[1]s.pub\n"+
		"StrictModes no\nPasswordAuthentication no\nPidFile none\nUsePAM no\n"+
		"KexAlgorithms curve25519-sha256\nSetEnv PATH=%s TMPDIR=%s TMUX_TMPDIR=%[3]s QUENCH_STATE_DIR=%s\n",
		key, os.Getenv("PATH"), dir, os.Getenv("QUENCH_STATE_DIR"))
	client := fmt.Sprintf("IdentityFile %s\n"+
		"StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n", key)
	err = errors.Join(
		run(dir, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key),
		os.MkdirAll("/run/sshd", 0o755),
		os.MkdirAll("/root/.ssh", 0o700),
		os.WriteFile("/root/.ssh/config", []byte(client), 0o600),
		os.WriteFile("/run/sshd_config", []byte(server), 0o600),
	)
	var names []string
	for i := 1; i <= nodes && err == nil; i++ {
		names = append(names, fmt.Sprintf("n%d", i))
		first := ""
		if i <= len(setup) {
			first = setup[i-1]
		}
		// The shell stays as the node's init, and reaps its orphans.
		script := fmt.Sprintf("hostname n%d; mount -t tmpfs tmpfs /root; cp -r /proc/$$/cwd/.ssh /root; cd /\n%s\n"+
			"/usr/sbin/sshd -D -f /run/sshd_config -o ListenAddress=%s & wait", i, first, Address(i))
		node := exec.Command("unshare", "--pid", "--uts", "--fork", "--mount-proc", "sh", "-c", script)
		node.Dir = "/root"
		node.Stderr = os.Stderr
		err = node.Start()
	}
	for i := 1; i <= nodes && err == nil; i++ {
		err = AwaitPort(Address(i) + ":22")
	}
	hosts := strings.Join(names, "\n") + "\n"
	err = errors.Join(err, os.WriteFile(filepath.Join(dir, "hosts"), []byte(hosts), 0o644))
	if err != nil {
		return nil, err
	}
	return startHead()
}

func startHead() ([]string, error) {
	head := exec.Command("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", "echo; sleep 100000 & wait")
	ready, err := head.StdoutPipe()
	if err == nil {
		err = head.Start()
	}
	if err != nil {
		return nil, err
	}
	_, err = ready.Read(make([]byte, 1))
	ns := fmt.Sprintf("/proc/%d/ns/", head.Process.Pid)
	return []string{"nsenter", "--pid=" + ns + "pid_for_children", "--mount=" + ns + "mnt", "--wd=."}, err
}

// AwaitPort returns when a server accepts connections at address.
func AwaitPort(address string) error {
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(20 * time.Millisecond) {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			return conn.Close()
		}
		if time.Now().After(deadline) {
			return err
		}
	}
}
