package attribute

import (
	"fmt"
	"path"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// HandedOff recognises a client whose work runs under an outside daemon, and
// so outlives it. It returns how to stop that work.
func HandedOff(p *job.Process) (advice string, ok bool) {
	if len(p.Args) < 2 {
		return "", false
	}
	// A wrapper script shows as its interpreter, followed by its own path.
	program, args := p.Program(), p.Args[1:]
	if path.Base(p.Args[0]) != program && path.Base(args[0]) == program {
		args = args[1:]
	}
	starts := slices.ContainsFunc(args, func(arg string) bool {
		return arg == "run" || arg == "exec" || arg == "start" || arg == "up"
	})
	if !starts {
		return "", false
	}
	switch {
	case program == "docker-compose" || program == "docker" && slices.Contains(args, "compose"):
		return "docker compose down", true
	case program == "kubectl":
		return "kubectl delete pod NAME (find it with: kubectl get pods)", true
	case program != "docker" && program != "nerdctl" && program != "podman":
		return "", false
	}
	if name, ok := job.FlagValue(args, "--name"); ok && job.CheckName(name) == nil {
		return fmt.Sprintf("%s stop %s", program, name), true
	}
	return fmt.Sprintf("%s stop CONTAINER (find it with: %[1]s ps)", program), true
}
