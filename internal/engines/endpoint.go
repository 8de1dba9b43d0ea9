package engines

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/textfile"
)

const (
	defaultDocker = "unix:///var/run/docker.sock"
	maxSettings   = 4 << 20
)

// findSocket returns the socket of the Docker engine that the caller's own docker
// would use, if that is on this machine and open to the caller. It opens none.
func (e *Engines) findSocket() string {
	address := os.Getenv("DOCKER_HOST")
	if address != "" && address == os.Getenv(job.RelayVar) {
		address = os.Getenv(job.RealDockerVar)
	}
	if address == "" {
		address = e.contextAddress()
	}
	path, local := strings.CutPrefix(address, "unix://")
	if !local || e.runner.Reachable(path) != nil || unix.Access(path, unix.W_OK) != nil {
		return ""
	}
	return path
}

// contextAddress is the address in Docker's current context, or "" if that cannot be told.
func (e *Engines) contextAddress() string {
	dir := cmp.Or(os.Getenv("DOCKER_CONFIG"), filepath.Join(os.Getenv("HOME"), ".docker"))
	var settings struct{ CurrentContext string }
	_ = e.readJSON(filepath.Join(dir, "config.json"), &settings) // Most users have none.
	name := cmp.Or(os.Getenv("DOCKER_CONTEXT"), settings.CurrentContext, "default")
	if name == "default" {
		return defaultDocker
	}
	var meta struct {
		Endpoints struct{ Docker struct{ Host string } }
	}
	path := filepath.Join(dir, "contexts/meta", fmt.Sprintf("%x", sha256.Sum256([]byte(name))), "meta.json")
	_ = e.readJSON(path, &meta) // The job's own docker will report that.
	return meta.Endpoints.Docker.Host
}

func (e *Engines) readFile(path string) ([]byte, error) {
	if err := e.runner.Reachable(path); err != nil {
		return nil, err
	}
	return textfile.Read(path, maxSettings)
}

func (e *Engines) readJSON(path string, into any) error {
	data, err := e.readFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}
