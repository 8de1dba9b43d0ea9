package launch

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// start starts the job's main process, inside every layer.
func (s *supervisor) start(streams [2]*os.File) error {
	id := s.current().ID
	dir, _ := cgroup.Make(id) // most users have none to write to
	var scope job.Scope
	if dir == "" {
		scope = cgroup.Scope()
	}
	s.mu.Lock()
	s.run.Cgroup = dir
	s.run.Scope = scope
	s.run.TrackGID = s.spec.TrackGID
	if s.spec.As != nil {
		s.run.AccountUID = &s.spec.As.UID
	}
	s.changed(s.run)
	s.mu.Unlock()
	if s.spec.Teardown != nil {
		// Only a record on disk can tell a later cancel about the teardown.
		s.saver.putWithTicket(s.current())
		s.saver.wait(recordWait)
	} else if run := s.current(); len(run.Daemons) > 0 {
		// By the last attempt's record, what starts now may have its tag from a daemon, and would be spared.
		s.saver.put(run)
		s.saver.wait(recordWait)
	}
	spec, err := s.jobSpec(id, dir)
	if err != nil {
		return err
	}
	spec.Files = []*os.File{os.Stdin, streams[0], streams[1]}
	s.starting.Lock()
	defer s.starting.Unlock()
	main, err := s.Runner.Start(spec)
	if errors.Is(err, syscall.ENOEXEC) { // a script with no #! line, as execvp runs it
		spec.Args = slices.Concat([]string{"sh", spec.Path}, spec.Args[1:])
		spec.Path = "/bin/sh"
		main, err = s.Runner.Start(spec)
	}
	if err != nil {
		return fmt.Errorf("cannot run %w", err)
	}
	s.main.Store(main)
	mainID, _ := s.Identify(main.PID)
	s.update(func(run *job.Run) {
		if s.state == job.Starting { // It may have been told to stop already.
			s.enter(job.Running)
		}
		run.Main = mainID
		if main.InCgroup && !slices.Contains(run.Layers, job.LayerCgroup) {
			run.Layers = slices.Concat([]job.Layer{job.LayerCgroup}, run.Layers)
		}
	})
	return nil
}

func (s *supervisor) jobSpec(id job.RunID, cgroupDir string) (child.Spec, error) {
	// An exec that hangs could not be given up, not even at the time limit.
	if name := s.spec.Command[0]; strings.Contains(name, "/") {
		if err := s.Runner.Reachable(name); err != nil {
			return child.Spec{}, fmt.Errorf("cannot run %s: %w", name, err)
		}
	}
	path, err := locate(s.spec.Command[0])
	if err != nil {
		return child.Spec{}, err
	}
	env := child.SetEnv(os.Environ(), job.Markers(id)...)
	env = child.SetEnv(env, job.HookVar,
		job.OriginVar+"="+string(s.current().Origin), job.AttemptVar+"="+strconv.Itoa(s.current().Attempt))
	env = child.SetEnv(env, defaults(s.spec, os.LookupEnv)...)
	env = child.SetEnv(env, s.current().GPUEnv...)
	if s.relay != nil {
		env = child.SetEnv(env, s.relay.Env()...)
	}
	if s.spec.As != nil {
		env = child.SetEnv(env, child.AccountEnv(s.spec.As)...)
	}
	return child.Spec{
		Path: path, Args: s.spec.Command, Env: env,
		Group: !s.terminal.present(), Credential: s.credential(), Tag: id.Tag(), Cgroup: cgroupDir,
		Processes: jobProcesses(ownProcessLimit(), os.Getuid()),
		OOMScore:  jobOOMScore(ownOOMScore(), availableMemory()),
	}, nil
}

func (s *supervisor) credential() *syscall.Credential {
	account := s.spec.As
	if s.spec.TrackGID == nil {
		return child.CredentialOf(account)
	}
	if account == nil {
		groups, _ := os.Getgroups() // it cannot fail on Linux
		account = &job.Account{UID: os.Getuid(), GID: os.Getgid(), Groups: groups}
	}
	credential := child.CredentialOf(account)
	credential.Groups = append(credential.Groups, uint32(*s.spec.TrackGID))
	return credential
}

// locate finds a command as a shell does.
func locate(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	if path, err := exec.LookPath(name); err == nil || errors.Is(err, exec.ErrDot) {
		return path, nil
	}
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil && !info.IsDir() {
			return "", fmt.Errorf("cannot run %s: %w", filepath.Join(dir, name), os.ErrPermission)
		}
	}
	hint := ""
	if _, err := os.Stat(name); err == nil {
		hint = "; for the file here, write ./" + name + ", or put its interpreter first"
	}
	return "", fmt.Errorf("cannot run %s: %w%s", name, exec.ErrNotFound, hint)
}
