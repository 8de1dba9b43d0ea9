package attribute

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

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

// Attached reports whether p is an engine's client that passes signals on to a container, and ends with that.
func Attached(p *job.Process) bool {
	_, isClient := HandedOff(p)
	return isClient && p.Program() != "kubectl" && !slices.Contains(p.Args, "exec") || Joins(p)
}

// ClientsAccountedFor reports whether a job that has had these processes has no attached
// client beside those of the attached containers that were stopped with it.
func ClientsAccountedFor(processes []*job.Process, containers int) bool {
	for _, p := range processes {
		if _, isClient := HandedOff(p); !isClient {
			continue
		}
		// Compose has any number of containers.
		if !Attached(p) || p.Program() == "docker-compose" || slices.Contains(p.Args, "compose") {
			return false
		}
		containers--
	}
	return containers >= 0
}

// Joins reports whether p is a client that may be attached to a container which it has not started.
func Joins(p *job.Process) bool {
	i := slices.IndexFunc(p.Args, func(arg string) bool {
		return slices.Contains([]string{"attach", "start", "up", "run", "exec"}, arg)
	})
	isClient := slices.Contains([]string{"docker", "docker-compose", "podman"}, p.Program())
	return isClient && i > 0 && p.Args[i] != "run" && p.Args[i] != "exec"
}

// Followed reports whether a run knows of all that a client of its job has started. A local Podman's
// containers stay in the run. Docker's are known if the client has gone through the relay.
func Followed(client *job.Process, run *job.Run) bool {
	if run == nil {
		return false
	}
	// An engine's own options come before its command.
	command := slices.IndexFunc(client.Args, func(arg string) bool {
		return slices.Contains([]string{"run", "exec", "start", "up"}, arg)
	})
	has := func(options ...string) bool {
		return slices.ContainsFunc(client.Args[:max(command, 0)], func(arg string) bool {
			return slices.ContainsFunc(options, func(option string) bool { return strings.HasPrefix(arg, option) })
		})
	}
	switch client.Program() {
	case "podman":
		remote := client.Env.Get("CONTAINER_HOST") != "" || has("-r", "--remote", "--url", "-c", "--connection")
		return !remote && !client.Hidden
	case "docker", "docker-compose":
		relayed := client.Unread() || client.Env.Get("DOCKER_HOST") == "unix://"+run.Relay.Path
		return run.Relay.Path != "" && relayed && !has("-H", "--host", "-c", "--context")
	}
	return false
}

// LogsIn reports whether p is running a command on another machine through ssh.
func LogsIn(p *job.Process) bool {
	return p.Comm == "ssh" && !slices.Contains(p.Args, "-N") || p.Comm == "pdsh"
}

// Spans reports whether a job with these processes may have more on other machines. run is its record, or nil.
func Spans(run *job.Run, processes []*job.Process, here job.Place) bool {
	beganHere := run != nil && run.Place == here
	if beganHere && run.Nodes != nil && len(run.Nodes.Hosts) > 0 {
		return true
	}
	return slices.ContainsFunc(processes, func(p *job.Process) bool {
		isRank := p.Marker() != "" && !p.Tag.OfRun() && !beganHere
		return isRank || hasRemotePeers(p.Env) || p.Comm == "srun" || namesHosts(p) || LogsIn(p) && !SharedDaemon(p, nil)
	})
}

// hasRemotePeers reports whether srun, torchrun or Open MPI has told a process that it is one of several nodes' ranks.
func hasRemotePeers(env job.Environ) bool {
	number := func(key string) int {
		n, _ := strconv.Atoi(env.Get(key)) // One that is missing counts as none.
		return n
	}
	exceeds := func(all, local string) bool { return number(local) > 0 && number(all) > number(local) }
	return number("SLURM_STEP_NUM_NODES") > 1 || exceeds("WORLD_SIZE", "LOCAL_WORLD_SIZE") ||
		exceeds("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
}

// namesHosts reports whether p is an MPI launcher that was told of machines. Its ssh may have exited.
func namesHosts(p *job.Process) bool {
	isFlag := func(arg string) bool {
		flag, _, _ := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		return strings.HasPrefix(arg, "-") && slices.Contains([]string{"H", "host", "hosts", "hostfile", "machinefile"}, flag)
	}
	isLauncher := slices.Contains([]string{"mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun"}, p.Program())
	return isLauncher && slices.ContainsFunc(p.Args, isFlag)
}
