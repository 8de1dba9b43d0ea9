package attribute

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// isWorkCommand reports whether a word is one of the commands with which a client starts or attends a container's work.
func isWorkCommand(word string) bool {
	return slices.Contains([]string{"run", "exec", "start", "up", "attach"}, word)
}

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
	if !slices.ContainsFunc(args, isWorkCommand) {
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

// envOption matches --env and -e, which may follow other switches. It captures a value in the same word.
var envOption = pattern.Lazy(`(?s)^(?:--env$|--env=|-[diPqt]*e=?)(.*)`)

// GivenToContainer returns the variables that an engine's client sets on its command line, the last one first.
func GivenToContainer(p *job.Process) (env job.Environ) {
	if _, isClient := HandedOff(p); !isClient {
		return ""
	}
	for i, arg := range p.Args {
		option := envOption().FindStringSubmatch(arg)
		if option == nil {
			continue
		}
		entry := option[1]
		if entry == "" && i+1 < len(p.Args) {
			entry = p.Args[i+1]
		}
		if strings.Contains(entry, "=") {
			env = job.Environ(entry+"\x00") + env
		}
	}
	return env
}

// AwaitsBatchJob reports whether p is a scheduler's client that waits for a job which it has submitted or been told of.
func AwaitsBatchJob(p *job.Process) bool {
	has := func(arg string) bool { return slices.Contains(p.Args, arg) }
	switch p.Program() {
	case "sbatch":
		return has("--wait") || has("-W")
	case "qsub":
		return has("-sync") || has("block=true") || has("-Wblock=true")
	}
	return p.Program() == "condor_wait"
}

// Attached reports whether p is an engine's client that passes signals on to a container, and ends with that.
func Attached(p *job.Process) bool {
	_, isClient := HandedOff(p)
	return isClient && p.Program() != "kubectl" && !slices.Contains(p.Args, "exec") || Joins(p)
}

// ClientsAccountedFor reports whether each of a job's clients has ended with one of the attached containers
// that were stopped. ended are its processes that have exited by themselves, and others are the rest.
func ClientsAccountedFor(ended, others []*job.Process, containers int) bool {
	isClient := func(p *job.Process) bool { _, is := HandedOff(p); return is }
	for _, p := range ended {
		if !isClient(p) {
			continue
		}
		// Compose has any number of containers.
		if !Attached(p) || p.Program() == "docker-compose" || slices.Contains(p.Args, "compose") {
			return false
		}
		containers--
	}
	return containers >= 0 && !slices.ContainsFunc(others, isClient)
}

// Joins reports whether p is a client that may be attached to a container which it has not started.
func Joins(p *job.Process) bool {
	i := slices.IndexFunc(p.Args, isWorkCommand)
	isClient := slices.Contains([]string{"docker", "docker-compose", "podman"}, p.Program())
	if !isClient || i <= 0 {
		return false
	}
	if p.Args[i] == "start" {
		return slices.ContainsFunc(p.Args[i+1:], attachOption().MatchString)
	}
	return p.Args[i] != "run" && p.Args[i] != "exec"
}

// attachOption matches the options with which start stays attached.
var attachOption = pattern.Lazy(`^(--attach|--interactive|-[a-z]*[ai])`)

// JoinsContainer reports whether p is such a client, and names the container with this id and name.
func JoinsContainer(p *job.Process, id, name string) bool {
	// An engine takes any prefix of an id, but a shorter one may well be another container's name.
	const shortID = 4
	names := func(arg string) bool {
		return name != "" && strings.TrimPrefix(arg, "/") == name || len(arg) >= shortID && strings.HasPrefix(id, arg)
	}
	return Joins(p) && slices.ContainsFunc(p.Args, names)
}

// Followed reports whether a run knows of all that a client of its job has started. A local Podman's
// containers stay in the run. Docker's are known if the client has gone through the relay.
func Followed(client *job.Process, run *job.Run) bool {
	if run == nil {
		return false
	}
	// An engine's own options come before its command.
	command := slices.IndexFunc(client.Args, isWorkCommand)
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
