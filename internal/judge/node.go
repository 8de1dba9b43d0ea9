package judge

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Answered returns the receipt of one node, as the quench that asked reads it.
// sent is nil if the node sent none. Advice in it is made to run on that node.
func Answered(node job.NodeResult, sent *job.Receipt, preview bool) job.Receipt {
	f := OfParts(preview, nil)
	if sent != nil {
		f.Parts = []job.Receipt{*sent}
	}
	if node.Error != "" || sent == nil {
		f = f.With(job.NodeFailed.Gap(cmp.Or(node.Error, "it sent no receipt")))
	}
	r := Receipt("", f)
	r.Notes = withoutSSHNote(r.Notes)
	if sent != nil && sent.Outcome != sent.Outcome.Worse(job.Gone) {
		r.Notes = append(r.Notes, "its outcome, "+string(sent.Outcome)+", is not one that this quench knows")
	}
	if !node.Local {
		adviseOn(&r, node.Host)
	}
	return r
}

func adviseOn(r *job.Receipt, host string) {
	for _, texts := range [][]string{r.Notes, r.Errors} {
		for i := range texts {
			texts[i] = job.AdviceOn(host, texts[i])
		}
	}
	for i, survivor := range r.Survivors {
		if survivor.Diagnosis == nil {
			continue
		}
		diagnosis := *survivor.Diagnosis
		diagnosis.NextSteps = slices.Clone(diagnosis.NextSteps)
		for n, step := range diagnosis.NextSteps {
			diagnosis.NextSteps[n] = job.CommandOn(host, step)
		}
		r.Survivors[i].Diagnosis = &diagnosis
	}
}

// OnNode returns a copy of a node's receipt in which everything says where it is.
// What the node has itself heard from others already does.
func OnNode(node job.NodeResult, answered job.Receipt) job.Receipt {
	r := Receipt("", OfParts(answered.DryRun, []job.Receipt{answered}))
	for i := range r.Stopped {
		r.Stopped[i].Host = cmp.Or(r.Stopped[i].Host, node.Host)
	}
	for i := range r.Survivors {
		r.Survivors[i].Host = cmp.Or(r.Survivors[i].Host, node.Host)
	}
	for i := range r.Spared {
		r.Spared[i].Host = cmp.Or(r.Spared[i].Host, node.Host)
	}
	for i := range r.GPUs {
		r.GPUs[i].Host = cmp.Or(r.GPUs[i].Host, node.Host)
	}
	for i := range r.Jobs {
		r.Jobs[i].Host = cmp.Or(r.Jobs[i].Host, node.Host)
	}
	for _, texts := range [][]string{r.Notes, r.Errors} {
		for i, text := range texts {
			placed := func(other job.NodeResult) bool { return strings.HasPrefix(text, other.Host+": ") }
			if !slices.ContainsFunc(r.Nodes, placed) {
				texts[i] = node.Host + ": " + text
			}
		}
	}
	// A run that has cleared its own nodes lists the one that it is on as local.
	node.Outcome = r.Outcome
	if i := slices.IndexFunc(r.Nodes, func(other job.NodeResult) bool { return other.Local }); i >= 0 {
		r.Nodes = slices.Delete(r.Nodes, i, i+1)
	}
	countNode(&r, node)
	return r
}

// ReleasedNodes is the gap of a cancel that has come too late to learn all of a job's nodes.
func ReleasedNodes(name string) job.Gap {
	const text = "%s is ending, and its scheduler lists only the nodes that are still at it; " +
		"to verify the others, cancel it again once it has ended"
	return job.NotAsked.Gap(fmt.Sprintf(text, name))
}

// OutOfSight is the gap of a cancel that has found no process of a job which its scheduler was running.
func OutOfSight(name string) job.Gap {
	const text = "%s was running, but none of its processes could be seen, as when it has a slot's account; " +
		"root can verify it with: quench sweep"
	return job.NotAsked.Gap(fmt.Sprintf(text, name))
}
