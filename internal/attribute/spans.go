package attribute

import (
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// This file tells a job that has a part on other machines, or in a container.

// LogsIn reports whether p is running a command on another machine through ssh.
func LogsIn(p *job.Process) bool {
	return p.Comm == "ssh" && !slices.Contains(p.Args, "-N") || p.Comm == "pdsh"
}

// Spans reports whether a job with these processes may have more on other machines. runs would end with it.
func Spans(runs []*job.Job, processes []*job.Process, here job.Place) bool {
	beganHere := map[job.RunID]bool{}
	for _, j := range runs {
		if j.Run.Place == here && j.Run.HasOtherNodes() {
			return true
		}
		beganHere[j.Run.ID] = j.Run.Place == here
	}
	return slices.ContainsFunc(processes, func(p *job.Process) bool {
		isRank := p.Marker() != "" && !p.Tag.OfRun() && !beganHere[p.Marker()]
		return isRank || hasRemotePeers(p.Env) || p.Comm == "srun" || namesHosts(p) || LogsIn(p) && !SharedDaemon(p, nil)
	})
}

// HasUnseenContainer reports whether a stop of these processes would end work in a
// container that is not among them, through a client or through one of these runs.
func HasUnseenContainer(runs []*job.Job, processes []*job.Process) bool {
	seen := map[string]bool{}
	for _, p := range processes {
		seen[p.Container.ID] = true
	}
	isUnseen := func(m job.Member) bool { return m.Container.ID != "" && !seen[m.Container.ID] }
	if slices.ContainsFunc(runs, func(j *job.Job) bool { return slices.ContainsFunc(j.Members, isUnseen) }) {
		return true
	}
	return slices.ContainsFunc(processes, func(p *job.Process) bool {
		_, isClient := HandedOff(p)
		return isClient && !slices.ContainsFunc(runs, func(j *job.Job) bool { return Followed(p, j.Run) })
	})
}

// LacksRanks reports whether some processes have a rank of a distributed job, and not all of its ranks.
// One that was started by hand is a job of its own, and may be waiting for the others.
func LacksRanks(processes []*job.Process) bool {
	lacks := func(rankVar, sizeVar string) bool {
		ranks, world := map[string]bool{}, 0
		for _, p := range processes {
			if rank := p.Env.Get(rankVar); rank != "" {
				size, _ := strconv.Atoi(p.Env.Get(sizeVar)) // One that is missing counts as none.
				ranks[rank] = true
				world = max(world, size)
			}
		}
		return len(ranks) < world
	}
	return lacks("RANK", "WORLD_SIZE") || lacks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") || lacks("PMI_RANK", "PMI_SIZE")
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
