package child

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

const (
	// maxOutput bounds what is kept of a helper's output.
	maxOutput = 64 << 20
	// pipeDelay is how long a grandchild may keep a finished helper's output open.
	pipeDelay = 200 * time.Millisecond
	// forkWait is how long a start is retried while no process can be made.
	forkWait = 2 * time.Second
)

// ErrTimeout means that a command was abandoned at its deadline.
var ErrTimeout = errors.New("no answer in time")

// Command is a helper program to run to its end.
type Command struct {
	Args []string
	// Env is added to this process's environment; Unset removes every variable
	// whose name starts with one of its entries.
	Env, Unset []string
	Stdin      io.Reader
	// Output, if set, takes both output streams instead of the Result.
	Output *os.File
	// Stream, if set, takes standard output as it arrives.
	Stream  io.Writer
	As      *job.Account
	Timeout time.Duration
	// HookOf marks the command as a helper of that run.
	HookOf job.RunID
}

// Result is what a command printed, and how it exited.
type Result struct {
	Stdout, Stderr []byte
	Code           int
	// Exited comes with ErrTimeout, and is closed when the KILL has worked.
	Exited <-chan struct{}
}

// Err describes a non-zero exit by the first thing that the command said.
func (r Result) Err(name string) error {
	if r.Code == 0 {
		return nil
	}
	var said []byte
	for _, text := range [][]byte{warning().ReplaceAll(r.Stderr, nil), r.Stdout, r.Stderr} {
		if len(said) == 0 {
			said = bytes.TrimSpace(text)
		}
	}
	line, _, _ := bytes.Cut(said, []byte{'\n'})
	return fmt.Errorf("%s exited with %d: %.300s", name, r.Code, line)
}

// warning matches a line that a tool may print whether or not it fails, with HTCondor's link beneath it.
var warning = pattern.Lazy(`(?m)^.*(?i:\bwarn(ing)?\b).*(\nFor details.*)?`)

// HelpRun marks every later command as a helper of this run, so that it is not
// taken for a part of the job because it is the supervisor's child.
func (r *Runner) HelpRun(id job.RunID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.helperOf = id
}

// Output runs a command, and returns its standard output if it exits with 0.
func (r *Runner) Output(ctx context.Context, c Command) ([]byte, error) {
	result, err := r.Run(ctx, c)
	if err != nil {
		return nil, err
	}
	return result.Stdout, result.Err(c.Args[0])
}

// Run runs a command in a session of its own. At the deadline it kills the
// command's group and returns without waiting: a process stuck in a driver
// does not die.
func (r *Runner) Run(ctx context.Context, c Command) (Result, error) {
	path, err := r.LookPath(c.Args[0])
	if err != nil {
		return Result{}, err
	}
	if c.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.Timeout)
		defer cancel()
	}
	var pipes plumbing
	defer pipes.close()
	var stdout, stderr capped
	spec := r.spec(path, c)
	switch {
	case c.Output != nil:
		spec.Files = []*os.File{pipes.feed(c.Stdin), c.Output, c.Output}
	case c.Stream != nil:
		spec.Files = []*os.File{pipes.feed(c.Stdin), pipes.drain(c.Stream), pipes.drain(&stderr)}
	default:
		spec.Files = []*os.File{pipes.feed(c.Stdin), pipes.drain(&stdout), pipes.drain(&stderr)}
	}
	if pipes.err != nil {
		return Result{}, fmt.Errorf("%s: %w", c.Args[0], pipes.err)
	}
	p, err := r.Start(spec)
	// The zombies of a job that had filled the limit on processes still count towards it.
	deadline := time.Now().Add(forkWait)
	for errors.Is(err, syscall.EAGAIN) && ctx.Err() == nil && time.Now().Before(deadline) {
		time.Sleep(forkWait / 100)
		p, err = r.Start(spec)
	}
	pipes.closeTheirs()
	if err != nil {
		return Result{}, err
	}
	select {
	case <-p.Done():
	case <-ctx.Done():
		p.SignalGroup(syscall.SIGKILL)
		pipes.finish(0)
		return Result{Stderr: stderr.data, Exited: p.Done()}, fmt.Errorf("%s: %w", c.Args[0], ErrTimeout)
	}
	pipes.finish(pipeDelay)
	if stdout.overflowed {
		return Result{}, fmt.Errorf("%s printed more than %d MiB", c.Args[0], maxOutput>>20)
	}
	return Result{Stdout: stdout.data, Stderr: stderr.data, Code: p.ExitCode()}, nil
}

func (r *Runner) spec(path string, c Command) Spec {
	spec := Spec{Path: path, Args: c.Args, Session: true, Credential: CredentialOf(c.As)}
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc(c.Unset, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	})
	if c.As != nil {
		// Root's environment may hold secrets that are not this user's to see.
		env = append([]string{"PATH=/usr/local/bin:/usr/bin:/bin"}, AccountEnv(c.As)...)
		keepInherited()
	}
	if c.HookOf == "" {
		r.mu.Lock()
		c.HookOf = r.helperOf
		r.mu.Unlock()
	}
	if c.HookOf != "" {
		spec.Tag = c.HookOf.Tag().As(job.RoleHook)
		env = SetEnv(env, append(job.MarkerVars(), job.HookVar+"="+string(c.HookOf))...)
	}
	spec.Env = SetEnv(env, c.Env...)
	return spec
}

// keepInherited keeps the descriptors that quench's caller has left open from passing on to any child.
func keepInherited() {
	entries, _ := os.ReadDir("/dev/fd") // Without the list, they cannot be found.
	for _, entry := range entries {
		if fd, _ := strconv.Atoi(entry.Name()); fd > 2 {
			syscall.CloseOnExec(fd)
		}
	}
}

// SetEnv returns env with each KEY=VALUE of changes set, and each bare KEY removed.
func SetEnv(env []string, changes ...string) []string {
	env = slices.Clone(env)
	for _, change := range changes {
		key, _, set := strings.Cut(change, "=")
		env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, key+"=") })
		if set {
			env = append(env, change)
		}
	}
	return env
}

// AccountEnv is the variables that say who a process runs as.
func AccountEnv(a *job.Account) []string {
	return []string{"HOME=" + a.Home, "USER=" + a.Name, "LOGNAME=" + a.Name}
}

// CredentialOf returns the credential of a, or nil for no account.
func CredentialOf(a *job.Account) *syscall.Credential {
	if a == nil {
		return nil
	}
	c := &syscall.Credential{Uid: uint32(a.UID), Gid: uint32(a.GID)}
	for _, gid := range a.Groups {
		c.Groups = append(c.Groups, uint32(gid))
	}
	return c
}

// capped is a buffer that stops growing at maxOutput.
type capped struct {
	data       []byte
	overflowed bool
}

func (c *capped) Write(p []byte) (int, error) {
	if c.overflowed || len(c.data)+len(p) > maxOutput {
		c.overflowed = true
		return len(p), nil
	}
	c.data = append(c.data, p...)
	return len(p), nil
}

// plumbing is the pipes between quench and one helper.
type plumbing struct {
	ours, theirs []*os.File
	reading      sync.WaitGroup
	err          error
}

func (p *plumbing) pipe() (read, write *os.File, ok bool) {
	read, write, err := os.Pipe()
	p.err = errors.Join(p.err, err)
	return read, write, err == nil
}

func (p *plumbing) feed(from io.Reader) *os.File {
	read, write, ok := p.pipe()
	if !ok {
		return nil
	}
	p.ours = append(p.ours, write)
	p.theirs = append(p.theirs, read)
	go func() {
		if from != nil {
			_, _ = io.Copy(write, from) // a helper need not read its input
		}
		_ = write.Close()
	}()
	return read
}

func (p *plumbing) drain(to io.Writer) *os.File {
	read, write, ok := p.pipe()
	if !ok {
		return nil
	}
	p.ours = append(p.ours, read)
	p.theirs = append(p.theirs, write)
	p.reading.Go(func() {
		if _, err := io.Copy(to, read); errors.Is(err, os.ErrDeadlineExceeded) {
			// The deadline is meant for grandchildren that keep the pipe open. On a busy machine it
			// can pass while the helper's own output is still in the pipe, and that must not be lost.
			takeBuffered(to, read)
		}
	})
	return write
}

func takeBuffered(to io.Writer, from *os.File) {
	raw, err := from.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) { // it fails only on a closed file
		buf := make([]byte, 1<<20)
		if n, _ := syscall.Read(int(fd), buf); n > 0 {
			_, _ = to.Write(buf[:n])
		}
	})
}

func (p *plumbing) finish(delay time.Duration) {
	for _, file := range p.ours {
		_ = file.SetDeadline(time.Now().Add(delay)) // it may be closed already
	}
	p.reading.Wait()
}

func (p *plumbing) closeTheirs() {
	for _, file := range p.theirs {
		_ = file.Close()
	}
}

func (p *plumbing) close() {
	p.closeTheirs()
	for _, file := range p.ours {
		_ = file.Close()
	}
}
