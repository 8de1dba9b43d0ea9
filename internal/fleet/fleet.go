// Package fleet carries one request to many nodes, over ssh or srun, and finds
// out which nodes those are.
package fleet

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

const (
	// slotLimit is how long a node that does not answer may keep the next from starting.
	slotLimit = 3 * time.Second
	// maxOpen bounds the connections that are waiting for a stop to finish.
	maxOpen = 512
	// sendLimit is the time allowed for the binary to reach a node.
	sendLimit = 2 * time.Minute

	exitSSHFailed = 255
	exitTimedOut  = 124
	exitNotFound  = 127
)

// Answer is what one node said, or why it did not.
type Answer struct {
	Host string
	Data []byte
	Err  error
	// Code is the exit code of the transport, where that failed.
	Code int
}

// Call is one request on its way to all nodes.
type Call struct {
	job.Nodes
	Runner *child.Runner
	// Request is one line of JSON. Limit is the longest that a node may work on it.
	Request []byte
	Limit   time.Duration
	// Repeatable means that the request may be sent again while a node is still at work on it.
	Repeatable bool
	// Answer is called once for each host, one call at a time.
	Answer func(Answer)

	// Reached, if set, is called once every host has begun, or has failed.
	Reached func()

	mu     sync.Mutex
	begun  map[string]bool
	binary func() ([]byte, error)
}

// Do returns when every node has answered or failed.
//
// Fanout limits how many connections are being set up, not how many are open:
// a node gives up its slot as soon as it has begun, so all nodes wait out the grace period together.
func (c *Call) Do() {
	c.binary = sync.OnceValues(readOwnBinary)
	// If a login script execs another shell, that shell reads the request as commands. With these
	// characters escaped, the request is a single word in which nothing expands.
	escaper := strings.NewReplacer(`\\`, `\u005c`, `\"`, `\u0022`, "$", `\u0024`, "`", `\u0060`, "!", `\u0021`)
	c.Request = []byte(escaper.Replace(string(c.Request)))
	hosts := c.Hosts
	c.begun = map[string]bool{}
	c.begin("")
	apart := func(host string) bool { return c.allocationOf(host) != c.allocationOf(hosts[0]) }
	if c.Via == job.ViaSrun && len(hosts) > 1 && !slices.ContainsFunc(hosts, apart) {
		hosts = c.inOneStep(hosts)
	}
	slots := make(chan struct{}, c.Fanout)
	open := make(chan struct{}, max(c.Fanout, maxOpen))
	var all sync.WaitGroup
	for _, host := range hosts {
		open <- struct{}{}
		slots <- struct{}{}
		release := sync.OnceFunc(func() { <-slots })
		slow := time.AfterFunc(slotLimit, release)
		all.Go(func() {
			c.ask(host, release)
			slow.Stop()
			release()
			<-open
		})
	}
	all.Wait()
}

// begin notes that a host has been reached, and calls Reached once all of them have.
// If host is "", it only makes that check.
func (c *Call) begin(host string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if host != "" {
		c.begun[host] = true
	}
	if len(c.begun) == len(c.Hosts) && c.Reached != nil {
		c.Reached()
		c.Reached = nil
	}
}

func (c *Call) answer(a Answer) {
	c.begin(a.Host)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.Answer(a)
}

// inOneStep uses Slurm's own tree to reach all nodes, and returns those that it
// did not: one node that is down fails the whole step.
func (c *Call) inOneStep(hosts []string) (rest []string) {
	o := c.attempt(hosts, c.srun(hosts, findScript), c.findInput(), 0, func() {})
	for _, host := range hosts {
		if !o.nodes[host].ended {
			rest = append(rest, host)
		}
	}
	return rest
}

// ask gets one node's answer, or gives the reason why there is none.
func (c *Call) ask(host string, started func()) {
	o := c.reach(host, started)
	for left := reconnections; left > 0 && c.Repeatable && o.dropped(host); left-- {
		o = c.reach(host, started)
	}
	if !o.nodes[host].ended {
		err := cmp.Or(o.err, errors.New("the connection ended without an answer"))
		c.answer(Answer{Host: host, Code: cmp.Or(o.code, 1), Err: err})
	}
}

// reach tries one node in every way there is.
func (c *Call) reach(host string, started func()) outcome {
	hosts := []string{host}
	transport := c.ssh
	if c.Via == job.ViaSrun {
		transport = c.srun
	}
	o := c.attempt(hosts, transport(hosts, findScript), c.findInput(), 0, started)
	if o.err != nil && strings.Contains(o.err.Error(), "command-line and remote command") {
		// Older versions of OpenSSH do not know this option, so it is passed only once
		// the error has shown that a RemoteCommand is set.
		transport = func(hosts []string, script string) []string {
			return slices.Insert(c.ssh(hosts, script), 1, "-o", "RemoteCommand=none")
		}
		o = c.attempt(hosts, transport(hosts, findScript), c.findInput(), 0, started)
	}
	refused := o.code == exitSSHFailed || o.code == exitNotFound
	if refused && c.Via == "" && c.SlurmJob != "" && !needsSSH(host) && !o.nodes[host].started {
		transport = c.srun
		sshErr := o.err
		o = c.attempt(hosts, transport(hosts, findScript), c.findInput(), 0, started)
		if o.err != nil {
			o.err = fmt.Errorf("%w; and through srun: %w", sshErr, o.err)
		}
	}
	if system := o.nodes[host].missing; system != "" {
		input, err := c.sendInput(system)
		if err != nil {
			o.err = err
			o.code = exitNotFound
		} else {
			o = c.attempt(hosts, transport(hosts, sendScript), input, sendLimit, started)
		}
	}
	if o.code == exitSSHFailed && c.Via != job.ViaSrun && !o.nodes[host].started {
		o.err = fmt.Errorf("%w (`ssh %s true` must work without a prompt)", o.err, job.ShellQuote(host))
	}
	return o
}

func (c *Call) ssh(hosts []string, script string) []string {
	seconds := strconv.Itoa(int(max(c.ConnectTimeout.Round(time.Second).Seconds(), 1)))
	remote := "sh -c '" + script + "'"
	options := []string{"ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=" + seconds}
	return slices.Concat(options, parseAddress(hosts[0]).sshArgs(), []string{remote})
}

func (c *Call) srun(hosts []string, script string) []string {
	count := strconv.Itoa(len(hosts))
	leader, part, heterogeneous := strings.Cut(c.allocationOf(hosts[0]), "+")
	args := []string{"srun", "--quiet", "--overlap", "--jobid=" + leader}
	if heterogeneous {
		args = append(args, "--het-group="+part)
	}
	return append(args,
		"--nodes="+count, "--ntasks="+count, "--ntasks-per-node=1", "--nodelist="+strings.Join(hosts, ","),
		"--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--chdir=/",
		"/bin/sh", "-c", script,
	)
}

func (c *Call) allocationOf(host string) string { return cmp.Or(c.SlurmJobs[host], c.SlurmJob) }

func (c *Call) findInput() io.Reader {
	self, _ := os.Executable() // without it the node tries its PATH
	line := func(path string) string { return strings.ReplaceAll(path, "\n", "") + "\n" }
	return strings.NewReader(line(os.Getenv("QUENCH_REMOTE_BIN")) + line(self) + string(c.Request) + "\n")
}

func (c *Call) sendInput(system string) (io.Reader, error) {
	goSystem := strings.NewReplacer(" ", "/", "x86_64", "amd64", "aarch64", "arm64").Replace(strings.ToLower(system))
	if goSystem != runtime.GOOS+"/"+runtime.GOARCH {
		return nil, fmt.Errorf("it has no quench, and this one is not built for %s; "+
			"install it there, or set QUENCH_REMOTE_BIN", system)
	}
	binary, err := c.binary()
	if err != nil {
		return nil, fmt.Errorf("it has no quench, and this one cannot be sent: %w", err)
	}
	header := fmt.Sprintf("%x\n%s\n", sha256.Sum256(binary), c.Request)
	return io.MultiReader(strings.NewReader(header), bytes.NewReader(binary)), nil
}

func readOwnBinary() ([]byte, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}

// outcome is how one connection went.
type outcome struct {
	nodes  map[string]*transcript
	err    error
	code   int
	stderr string
}

// reconnections is two, since the first may still go through an ssh master that is dying.
const reconnections = 2

// dropped reports whether a connection was cut, rather than refused. With ControlMaster, it may have
// run through an ssh of the job that is being stopped.
func (o outcome) dropped(host string) bool {
	// The client of a master that has died exits without a word, or names one of its mux_client functions.
	lostMaster := o.stderr == "" || strings.Contains(o.stderr, "mux_client")
	return o.code == exitSSHFailed && (o.nodes[host].started || lostMaster) && !o.nodes[host].ended
}

// attempt makes one connection, and passes on each answer as it arrives.
func (c *Call) attempt(hosts, args []string, input io.Reader, extra time.Duration, started func()) outcome {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	// Connecting and logging in get the time limit once each.
	silence := time.AfterFunc(2*c.ConnectTimeout+extra, cancel)
	defer silence.Stop()
	l := &listener{nodes: map[string]*transcript{}, heard: func(node string, t *transcript) {
		silence.Reset(c.ConnectTimeout + 2*heartbeat)
		if t.started {
			started()
			c.begin(node)
		}
		if t.ended {
			c.answer(Answer{Host: node, Data: t.data})
		}
	}}
	for _, host := range hosts {
		l.nodes[host] = &transcript{}
	}
	if len(hosts) == 1 {
		l.only = hosts[0]
	}
	// srun would otherwise lay out this step from the variables that describe the job's own step.
	unset := []string{
		"SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_DISTRIBUTION",
		"SLURM_HOSTFILE", "SLURM_LABELIO", "SLURM_STD", "SLURM_UNBUFFEREDIO",
	}
	result, err := c.Runner.Run(ctx, child.Command{
		Args:    args,
		Unset:   unset,
		Env:     []string{job.StepVar + "=1"},
		Stdin:   input,
		Stream:  l,
		Timeout: c.Limit + 2*c.ConnectTimeout + extra,
	})
	o := outcome{nodes: l.nodes, err: err, code: result.Code, stderr: string(result.Stderr)}
	switch {
	case errors.Is(err, child.ErrTimeout):
		o.code = exitTimedOut
	case errors.Is(err, exec.ErrNotFound):
		o.code = exitNotFound
	case result.Code != 0:
		// A login script may have written to stderr first, so the cause is on the last line.
		lines := strings.Split(strings.TrimSpace(string(result.Stderr)), "\n")
		o.err = fmt.Errorf("%.300s", cmp.Or(strings.TrimSpace(lines[len(lines)-1]), args[0]+" failed"))
	}
	return o
}
