package consult

import (
	"maps"
	"slices"
	"sync"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// recognition is an authority's Recognise, once for each snapshot however many jobs ask.
// It first gives their labels back to the processes that have shed them.
type recognition struct {
	authority job.Authority
	machine   *Machine
	marks     attribute.Marks
	load      sync.Once

	mu       sync.Mutex
	snapshot *job.Snapshot
	found    map[int]job.Recognition
	err      error
	// inSight means that the authority has been seen to have a job here.
	inSight   bool
	sightings map[job.ID]job.Sighting
	// keys has the job that each process has last named in its own variables.
	keys map[job.ID]job.Key
}

func newRecognition(authority job.Authority, machine *Machine) *recognition {
	parent := func(p *job.Process) *job.Process { return machine.Read(p.PPID) }
	return &recognition{
		authority: authority, machine: machine, sightings: map[job.ID]job.Sighting{}, keys: map[job.ID]job.Key{},
		marks: attribute.Marks{Traits: authority.Traits(), Parent: parent},
	}
}

func (r *recognition) usesMarks() bool { return len(r.marks.Traits.Labels) > 0 }

// interest is the authority's, with the processes that other marks may tie to its jobs.
func (r *recognition) interest() job.Interest {
	want := r.authority.Interest()
	if !r.usesMarks() {
		return want
	}
	r.load.Do(func() {
		h := r.machine.host
		stored, _ := h.Store.Sightings(h.Place, r.marks.Traits.Identity) // Whoever writes there warns of a failure.
		r.add(stored)
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	want.Anonymous = want.Anonymous || r.inSight
	for id := range r.sightings {
		want.PIDs = append(want.PIDs, id.PID)
	}
	slices.Sort(want.PIDs)
	return want
}

// add remembers more sightings.
func (r *recognition) add(sightings []job.Sighting) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range sightings {
		r.sightings[s.ID] = s
		r.snapshot = nil
	}
}

// replace makes these the sightings of the processes that a snapshot shows, and forgets the dead. It returns all.
func (r *recognition) replace(snapshot *job.Snapshot, sightings []job.Sighting) []job.Sighting {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range sightings {
		if earlier, known := r.sightings[s.ID]; !known || earlier.Labels != s.Labels {
			r.sightings[s.ID] = s
		}
	}
	maps.DeleteFunc(r.sightings, func(id job.ID, _ job.Sighting) bool {
		return !snapshot.Has(id) && r.machine.host.IsDead(id)
	})
	return slices.SortedFunc(maps.Values(r.sightings), func(a, b job.Sighting) int { return a.PID - b.PID })
}

// relabelled returns p with the labels that it has shed.
func (r *recognition) relabelled(p *job.Process) *job.Process {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.marks.Relabelled(p, r.sightings[p.ID])
}

// Recognise implements attribute.Recogniser.
func (r *recognition) Recognise(snapshot *job.Snapshot) (map[int]job.Recognition, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.snapshot == snapshot {
		return r.found, r.err
	}
	before := r.machine.failure()
	r.snapshot = snapshot
	relabelled := r.recognise()
	if r.usesMarks() {
		r.followOpenFiles(relabelled)
	} else if r.marks.Traits.Configured {
		r.recallKeys()
		r.leaveOutTeardowns()
	}
	r.err = r.machine.failedSince(before)
	return r.found, r.err
}

// recognise sets found, and returns the snapshot as the authority has seen it.
func (r *recognition) recognise() *job.Snapshot {
	var changed []*job.Process
	for id, s := range r.sightings {
		if p := r.snapshot.Get(id.PID); p != nil && r.marks.Relabelled(p, s) != p {
			changed = append(changed, r.marks.Relabelled(p, s))
		}
	}
	snapshot := r.snapshot
	if len(changed) > 0 {
		snapshot = snapshot.With(changed, nil)
	}
	r.found = r.authority.Recognise(snapshot)
	for _, p := range changed {
		found := r.found[p.PID]
		if i := slices.Index(found.Evidence, job.ByMarker); i >= 0 {
			found.Evidence = slices.Replace(slices.Clone(found.Evidence), i, i+1, r.sightings[p.ID].By)
			r.found[p.PID] = found
		}
	}
	return snapshot
}

// recallKeys keeps a process that has wiped its id from being taken for a part of the job that has started it.
func (r *recognition) recallKeys() {
	for _, p := range r.snapshot.Processes {
		found, recognised := r.found[p.PID]
		key, known := r.keys[p.ID]
		if slices.Contains(found.Evidence, job.ByMarker) {
			r.keys[p.ID] = found.Key
		} else if known && !recognised && attribute.Retitled(p) {
			r.found[p.PID] = job.Recognition{Key: key}
		}
	}
	const slack = 1000 // A snapshot may be of a part of the machine, so the rest is probed only now and then.
	if len(r.keys) > 2*len(r.snapshot.Processes)+slack {
		dead := func(id job.ID, _ job.Key) bool { return r.machine.host.IsDead(id) }
		maps.DeleteFunc(r.keys, dead)
	}
}

// leaveOutTeardowns keeps another quench's teardown from passing for the job whose id it is given.
func (r *recognition) leaveOutTeardowns() {
	for _, p := range r.snapshot.Processes {
		found := r.found[p.PID]
		if len(found.Evidence) > 0 && attribute.InTeardown(p, r.machine.Read) {
			r.found[p.PID] = job.Recognition{Key: found.Key}
		}
	}
}

func (r *recognition) followOpenFiles(relabelled *job.Snapshot) {
	for _, found := range r.found {
		r.inSight = r.inSight || len(found.Evidence) > 0
	}
	more := r.marks.ByOpenFile(relabelled, r.found)
	for _, s := range more {
		r.sightings[s.ID] = s
	}
	if len(more) > 0 {
		r.recognise()
	}
}
