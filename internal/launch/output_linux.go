package launch

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// openOutput opens the log that the user has named. It is added to, so that a second run loses nothing of the first.
func (s *supervisor) openOutput() (err error) {
	if s.spec.Log == "" {
		return nil
	}
	s.output, err = os.OpenFile(s.spec.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666)
	if err != nil {
		return fmt.Errorf("--log: %w", err)
	}
	return nil
}

// redirectOutput records where the output goes. A detached supervisor sends its own there too.
func (s *supervisor) redirectOutput() (err error) {
	if s.output == nil && s.launcher != nil {
		s.output, err = s.defaultLog()
	}
	if s.output == nil {
		return err
	}
	s.run.Log = s.output.Name()
	if info, err := s.output.Stat(); err == nil && s.spec.Log != "" {
		s.run.LogFrom = info.Size()
	}
	if s.launcher == nil {
		return nil
	}
	log := s.output
	s.output = nil
	defer log.Close()
	if err := errors.Join(unix.Dup3(int(log.Fd()), 1, 0), unix.Dup3(int(log.Fd()), 2, 0)); err != nil {
		return fmt.Errorf("send output to %s: %w", log.Name(), err)
	}
	return nil
}

func (s *supervisor) defaultLog() (*os.File, error) {
	log, err := s.OpenLog(s.run)
	if err != nil {
		log, err = os.CreateTemp("", "quench-"+s.run.ID.Name()+"-*.log")
	}
	if err != nil {
		return nil, fmt.Errorf("neither the state folder nor the temporary one takes a log: %w", err)
	}
	return log, nil
}

// streams returns where the job's two streams end up.
func (s *supervisor) streams() (stdout, stderr *os.File) {
	if s.output != nil {
		return s.output, s.output
	}
	return os.Stdout, os.Stderr
}
