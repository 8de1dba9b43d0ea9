package attribute

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Recogniser says which job each process of a snapshot belongs to, by PID.
type Recogniser interface {
	Recognise(*job.Snapshot) (map[int]job.Recognition, error)
}

// OwnerRule selects the processes that an authority recognises as one job's.
type OwnerRule struct {
	Key        job.Key
	Want       job.Interest
	Recogniser Recogniser
	// Launchers are set unless the authority is a scheduler, which tells submitted jobs apart by itself.
	Launchers []job.Launcher
	// Only, if set, narrows the job to one attempt. Stays is as in job.Answer.
	Only, Stays func(*job.Process) bool

	found map[int]job.Recognition
}

// Interest implements Rule.
func (r OwnerRule) Interest() job.Interest { return r.Want }

// Bind implements Binder.
func (r OwnerRule) Bind(snapshot *job.Snapshot, _ Context) (Rule, error) {
	found, err := r.Recogniser.Recognise(snapshot)
	return r.Given(found), err
}

// Given returns the rule for a snapshot in which the authority has recognised these processes.
func (r OwnerRule) Given(found map[int]job.Recognition) OwnerRule {
	r.found = found
	return r
}

// Test implements Rule.
func (r OwnerRule) Test(p *job.Process) Finding {
	f := r.standing(p)
	f.Claimed = r.found[p.PID].Claimed
	f.Elsewhere = r.found[p.PID].Elsewhere
	return f
}

func (r OwnerRule) standing(p *job.Process) Finding {
	found, recognised := r.found[p.PID]
	switch {
	case found.Key != r.Key && found.Nameless:
		return Finding{}
	case recognised && found.Key != r.Key:
		return Finding{Standing: Foreign, Inherited: found.Inherited}
	case recognised && r.Stays != nil && r.Stays(p):
		return Finding{Standing: Kept, Reason: "outlives its job by design"}
	case r.Only != nil && !r.Only(p):
		return Finding{LeftOut: true}
	}
	return claimed(found.Evidence...)
}

// ReassignKeepers corrects what has been recognised in the keepers of a run whose job has been given another
// id than they have inherited, as by `quench run -- env RUN_ID=2 …`. Taking them would cancel that other job.
// keyIn returns the job that some variables name, or the zero Key.
func ReassignKeepers(snapshot *job.Snapshot, found map[int]job.Recognition, keyIn func(job.Environ) job.Key) {
	missing := missingTags(snapshot)
	keys := map[job.Label][]job.Key{}
	keepers := map[int]job.Label{}
	inherited := map[job.Label]job.Key{}
	var helpers []*job.Process
	for _, p := range snapshot.Processes {
		r, recognised := found[p.PID]
		tag := cmp.Or(missing[p.PID], p.Tag)
		switch {
		case !recognised:
		case tag.Keeper():
			keepers[p.PID] = job.Label{UID: p.UID, Tag: tag.Run()}
			inherited[keepers[p.PID]] = r.Key
		// A keeper's hooks, and its questions to the driver, have the keeper's own variables.
		case tag.Role() == job.RoleHook:
			helpers = append(helpers, p)
		case tag.OfRun():
			keys[p.Label()] = append(keys[p.Label()], r.Key)
		case p.Marker() != "":
			run := job.Label{UID: p.UID, Tag: p.Marker().Tag()}
			keys[run] = append(keys[run], r.Key)
		}
	}
	// A run that is waiting for its GPUs, or to restart, has only its command line to go by.
	for pid, run := range keepers {
		if len(keys[run]) > 0 {
			continue
		}
		env := commandEnv(snapshot.Get(pid))
		if env == "" {
			continue
		}
		if key := keyIn(env); key != (job.Key{}) {
			keys[run] = []job.Key{key}
		}
	}
	for _, p := range helpers {
		run := job.Label{UID: p.UID, Tag: p.Tag.Run()}
		if key, kept := inherited[run]; kept && found[p.PID].Key == key {
			keepers[p.PID] = run
		}
	}
	for pid, run := range keepers {
		if ofJob := keys[run]; len(ofJob) > 0 && !slices.Contains(ofJob, found[pid].Key) {
			found[pid] = job.Recognition{Key: ofJob[0]}
		} else if len(ofJob) == 0 && snapshot.Failure() != nil { // Its job may be among what was not read.
			found[pid] = job.Recognition{}
		}
	}
}

// Retitled reports whether a process has overwritten its environment, as setproctitle does.
func Retitled(p *job.Process) bool { return !strings.Contains(string(p.Env), "=") }

// InTeardown reports whether p is a hook that is still running, or descends from one.
// What a hook leaves behind has its labels too, but may be a job's next attempt.
func InTeardown(p *job.Process, read func(pid int) *job.Process) bool {
	if p.Tag.Role() != job.RoleHook && p.Env.Get(job.HookPIDVar) == "" {
		return false
	}
	// A hook in a container knows itself by its PID there.
	isHook := func(p *job.Process) bool { return p.Env.Get(job.HookPIDVar) == strconv.Itoa(cmp.Or(p.InnerPID, p.PID)) }
	parentOf := func(p *job.Process) *job.Process { return read(p.PPID) }
	return isHook(p) || slices.ContainsFunc(slices.Collect(p.Ancestors(parentOf)), isHook)
}
