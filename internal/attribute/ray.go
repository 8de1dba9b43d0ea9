package attribute

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// This file is about the Ray clusters that a job of another owner has started or used.

// RayService reports whether p is one of the programs that make up a node of a Ray cluster.
func RayService(p *job.Process) bool {
	command := p.Command()
	marks := []string{"/ray/dashboard/", "/ray/_private/", "/ray/autoscaler/", "-m ray.util.client.server"}
	return p.Comm == "raylet" || p.Comm == "gcs_server" ||
		slices.ContainsFunc(marks, func(mark string) bool { return strings.Contains(command, mark) })
}

// ofSharedCluster reports whether p is a service that `ray start` has left, of a node with a driver outside the job.
// That driver needs them all, and the workers that hold a GPU may be its own.
// A scheduler gives the GPUs to its next job, so there a cluster is a service like any other.
func (w *walk) ofSharedCluster(p *job.Process, from heritage) bool {
	if len(w.Services) == 0 || from.parent != nil || OfScheduler(w.rule) || !RayService(p) {
		return false
	}
	return slices.ContainsFunc(w.snapshot.Processes, func(raylet *job.Process) bool {
		beside := raylet.PPID == p.PPID && raylet.SID == p.SID
		return raylet.Comm == "raylet" && beside && w.Services[raylet.ID] == job.ServesOutsiders
	})
}

// WaitsForRay reports whether a job's processes have a `ray job submit`, and neither the cluster nor its work.
func WaitsForRay(processes []*job.Process) bool {
	submits := func(p *job.Process) bool {
		i := slices.Index(p.Args, "job")
		return i > 0 && slices.Index(p.Args, "submit") == i+1 && p.Runs("ray")
	}
	// The cluster may be on other nodes, beneath an srun or an ssh.
	ofCluster := func(p *job.Process) bool {
		isWork := p.Env.Get("RAY_RAYLET_PID") != "" || p.Env.Get("RAY_JOB_CONFIG_JSON_ENV_VAR") != ""
		return isWork || p.Comm == "raylet" || strings.Contains(p.Command(), "ray start")
	}
	return slices.ContainsFunc(processes, submits) && !slices.ContainsFunc(processes, ofCluster)
}
