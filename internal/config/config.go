// Package config reads config.toml.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/pelletier/go-toml/v2"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/textfile"
)

const (
	systemFile = "/etc/quench/config.toml"
	maxSize    = 1 << 20
)

// ErrUnreachable means that a file could not be looked at, as on a dead mount.
// The configuration that comes with it is usable.
var ErrUnreachable = errors.New("going on without it")

// Config is the settings of all files together.
type Config struct {
	Grace           Duration `toml:"grace"`
	Timeout         Duration `toml:"timeout"`
	Signal          Signal   `toml:"signal"`
	TeardownTimeout Duration `toml:"teardown_timeout"`
	Keep            Duration `toml:"keep"`
	DriverTimeout   Duration `toml:"driver_timeout"`
	SharedDaemons   []string `toml:"shared_daemons"`

	Tables     []Table    `toml:"table"`
	Schedulers Schedulers `toml:"schedulers"`
	Watch      Watch      `toml:"watch"`
}

// Signal is a signal by name or number, as a flag or in the file.
type Signal struct{ job.Signal }

// Set implements pflag.Value.
func (s *Signal) Set(text string) (err error) {
	s.Signal, err = job.ParseSignal(text)
	return err
}

// Type implements pflag.Value.
func (*Signal) Type() string { return "signal" }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Signal) UnmarshalText(text []byte) error { return s.Set(string(text)) }

// Default is the configuration with no file.
func Default() Config {
	policy := job.DefaultPolicy()
	return Config{
		Grace:           Duration{policy.Grace},
		Timeout:         Duration{policy.Timeout},
		Signal:          Signal{policy.Signal},
		TeardownTimeout: Duration{job.DefaultTeardownTimeout},
		DriverTimeout:   Duration{5 * time.Second},
		Schedulers:      Schedulers{Settle: Duration{time.Minute}},
		Watch:           Watch{Interval: Duration{time.Second}, SchedulerInterval: Duration{30 * time.Second}},
		Keep:            Duration{30 * 24 * time.Hour},
	}
}

// Policy is the stop that the configuration asks for.
func (c Config) Policy() job.Policy {
	return job.Policy{
		Signal:  c.Signal.Signal,
		Grace:   c.Grace.Duration,
		Timeout: c.Timeout.Duration,
		Daemons: c.SharedDaemons,
	}
}

// Load reads the file at path; or, if that is empty, the system's file and
// then the user's, whose settings win.
func Load(path string, runner *child.Runner) (Config, error) {
	c := Default()
	if path != "" {
		err := c.read(path, runner)
		if errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("%w; correct --config or QUENCH_CONFIG", err)
		}
		return c, err
	}
	var unreachable error
	for _, path := range []string{systemFile, userFile()} {
		if user := controller(path, runner); user != 0 {
			unreachable = c.readAs(user, path)
			continue
		}
		switch err := c.read(path, runner); {
		case err == nil || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR):
		case errors.Is(err, bounded.ErrHung) || errors.Is(err, fs.ErrPermission):
			unreachable = fmt.Errorf("%w; %w", err, ErrUnreachable)
		default:
			return c, err
		}
	}
	return c, unreachable
}

func userFile() string {
	if dir := os.Getenv("XDG_CONFIG_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "quench", "config.toml")
	}
	if home := os.Getenv("HOME"); home != "" {
		return filepath.Join(home, ".config", "quench", "config.toml")
	}
	return ""
}

func (c *Config) read(path string, runner *child.Runner) error {
	var data []byte
	err := runner.Reachable(path)
	if err == nil {
		data, err = textfile.Read(path, maxSize)
	}
	if err == nil {
		err = c.parse(data)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func (c *Config) parse(data []byte) error {
	// A later file adds to the shared daemons, but its tables replace the earlier ones.
	daemons, tables := c.SharedDaemons, c.Tables
	c.SharedDaemons = nil
	c.Tables = nil
	err := toml.NewDecoder(bytes.NewReader(data)).DisallowUnknownFields().Decode(c)
	c.SharedDaemons = append(daemons, c.SharedDaemons...)
	if c.Tables == nil {
		c.Tables = tables
	}
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		key := strings.Join(unknown.Errors[0].Key(), ".")
		return fmt.Errorf("line %d: unknown key %q; docs/configuration.md lists the keys", line, key)
	}
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		return fmt.Errorf("line %d: %s", line, strings.TrimPrefix(bad.Error(), "toml: "))
	}
	if err != nil {
		return err
	}
	return checkValues(data)
}
