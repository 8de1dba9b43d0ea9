package attribute

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// This file is about the Ray clusters that a job of another owner has started or used.

const (
	// RayletVar is in the environment of each worker, and of all that those start.
	RayletVar = "RAY_RAYLET_PID"
	// RaySubmittedVar is what a submitted job's entry point has in its place.
	RaySubmittedVar = "RAY_JOB_CONFIG_JSON_ENV_VAR"
)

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

// submissionOnSparedNode returns the gap for a job that was submitted to a spared node before this one ended.
// Its variables are the node's, so they do not say who has submitted it.
func (w *walk) submissionOnSparedNode() []job.Gap {
	isRaylet := func(p job.Exempt) bool { return p.Why == job.Shared && p.Comm == "raylet" }
	mayBeOurs := func(p job.Exempt) bool {
		return p.Why == job.Shared && p.Env.Get(RaySubmittedVar) != "" && !BegunAfterwards(p.Process, w.snapshot, w.Handover)
	}
	if !slices.ContainsFunc(w.found.Spared, isRaylet) || !slices.ContainsFunc(w.found.Spared, mayBeOurs) {
		return nil
	}
	return []job.Gap{job.Unproven.Gap("the spared Ray node runs a submitted job, which may be this one's; see: ray job list")}
}

// WaitsForRay reports whether a job's processes have a `ray job submit`, and neither the cluster nor its work.
func WaitsForRay(processes []*job.Process) bool {
	submits := func(p *job.Process) bool {
		i := slices.Index(p.Args, "job")
		return i > 0 && slices.Index(p.Args, "submit") == i+1 && p.Runs("ray")
	}
	// The cluster may be on other nodes, beneath an srun or an ssh.
	ofCluster := func(p *job.Process) bool {
		isWork := p.Env.Get(RayletVar) != "" || p.Env.Get(RaySubmittedVar) != ""
		return isWork || p.Comm == "raylet" || strings.Contains(p.Command(), "ray start")
	}
	return slices.ContainsFunc(processes, submits) && !slices.ContainsFunc(processes, ofCluster)
}
