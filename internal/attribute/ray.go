package attribute

import (
	"encoding/json"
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

// LeftToRay returns the gap that a job leaves if one of its processes is a `ray job submit`, and neither
// the cluster nor its work is among the rest. rule is what the job is known by.
func LeftToRay(processes []*job.Process, rule Rule) []job.Gap {
	i := slices.IndexFunc(processes, submitsToRay)
	if i < 0 {
		return nil
	}
	client := processes[i]
	// The cluster may be on other nodes, beneath an srun or an ssh. A shell's command may only mention it.
	startsCluster := func(p *job.Process) bool {
		return p.Comm == "raylet" || !p.IsShell() && strings.Contains(p.Command(), "ray start")
	}
	// The client has Ray's variables too, if it runs on a cluster itself.
	isWork := func(p *job.Process) bool {
		return p.Start > client.Start && p.Env.Get(RayletVar)+p.Env.Get(RaySubmittedVar) != ""
	}
	switch {
	case slices.ContainsFunc(processes, startsCluster) || slices.ContainsFunc(processes, isWork):
		return nil
	case passesItsID(client, rule):
		const text = "the job has submitted work to Ray, which is stopped only where it has begun, " +
			"and on the nodes that are asked; see: ray job list"
		return []job.Gap{job.Remark.Gap(text)}
	}
	const text = "ray job submit is only a client: its job goes on in the cluster. " +
		"Stop it with: quench cancel ray:SUBMISSION (find it with: ray job list)"
	return []job.Gap{job.HandedOff.Gap(text)}
}

func submitsToRay(p *job.Process) bool {
	i := slices.Index(p.Args, "job")
	return i > 0 && slices.Index(p.Args, "submit") == i+1 && p.Runs("ray")
}

// passesItsID reports whether a client gives what it submits the variable by which a row's job is known.
func passesItsID(client *job.Process, rule Rule) bool {
	var runtime struct {
		Variables map[string]string `json:"env_vars"`
	}
	text, _ := job.FlagValue(client.Args, "--runtime-env-json")
	if !OfRow(rule) || json.Unmarshal([]byte(text), &runtime) != nil {
		return false
	}
	return slices.ContainsFunc(rule.Interest().Env, func(prefix string) bool {
		key, _, _ := strings.Cut(prefix, "=")
		return runtime.Variables[key] != "" && runtime.Variables[key] == client.Env.Get(key)
	})
}
