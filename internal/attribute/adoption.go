package attribute

import (
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Adoption says which of the tags that stops give are one job's, beyond those
// that name one of its members as their bearers' ancestor.
type Adoption struct {
	// Selection is the same for every stop of the job. Without it, no such tag counts.
	Selection string
	// DeadRoot, if set, is the PID of a process that was selected after it had died.
	DeadRoot int
	// Earlier, if set, is a tag that an earlier release gave to the job.
	Earlier job.Tag
}

// bearers returns the processes, other than members, that have one of the job's adopted tags.
func (a Adoption) bearers(snapshot *job.Snapshot, c Context, members []job.Member) (ids []job.ID) {
	var tagged []*job.Process
	for _, p := range snapshot.Processes {
		if _, known := c.Known[p.ID]; !known && p.Tag.Adopted() && a.Selection != "" {
			tagged = append(tagged, p)
		}
	}
	if len(tagged) == 0 {
		return nil
	}
	follows := a.follows(members, stillOfJob(c, snapshot, members))
	users, isMember := map[int]bool{}, map[job.ID]bool{}
	add := func(m job.Member) {
		users[m.UID] = true
		isMember[m.ID] = true
	}
	for _, m := range c.Known {
		add(m)
	}
	for _, m := range members {
		add(m)
	}
	// Anyone can copy a tag, so it counts only for a user who is known to have a part in the job.
	whoseUnknown := c.Users.All && (len(users) == 0 || users[job.NoUID])
	for _, p := range tagged {
		ofUser := users[p.UID] || whoseUnknown || c.Users == job.Users{UID: p.UID}
		if !isMember[p.ID] && ofUser && follows(p.Tag) {
			ids = append(ids, p.ID)
		}
	}
	return ids
}

// stillOfJob returns the earlier members, without the pooled workers that have moved on. The
// stop of a later row may have given those a tag, which names them as this job's would.
func stillOfJob(c Context, snapshot *job.Snapshot, members []job.Member) map[job.ID]job.Member {
	known := maps.Clone(c.Known)
	maps.DeleteFunc(known, func(id job.ID, m job.Member) bool {
		_, departed := c.Departed[id]
		isIt := func(now job.Member) bool { return now.ID == id }
		return !m.Claimed.IsZero() && (departed || snapshot.Has(id) && !slices.ContainsFunc(members, isIt))
	})
	return known
}

// follows returns the test of whether an adopted tag is one of the job's.
func (a Adoption) follows(members []job.Member, known map[job.ID]job.Member) func(job.Tag) bool {
	lineages, workers := map[job.Lineage]bool{}, map[job.Lineage]bool{}
	add := func(m job.Member) {
		lineages[m.Lineage()] = true
		if !m.Claimed.IsZero() {
			workers[m.Lineage()] = true
		}
	}
	for _, m := range known {
		add(m)
	}
	for _, m := range members {
		add(m)
	}
	return func(tag job.Tag) bool {
		// A pooled worker has handed such a tag to all of its jobs since it was last stopped.
		ofManyJobs := tag.OfMovedOn() && workers[tag.Lineage()]
		return lineages[tag.Lineage()] && !ofManyJobs || a.gave(tag)
	}
}

func (a Adoption) gave(tag job.Tag) bool {
	return tag.GivenBy(a.Selection) || tag == a.Earlier || a.DeadRoot != 0 && tag.Lineage().PID() == a.DeadRoot
}

// Tags returns the tag to give each member that has none by which the job is followed.
// Parents must come before their children.
func (a Adoption) Tags(members []job.Member, known map[job.ID]job.Member) map[job.ID]job.Tag {
	follows := a.follows(members, known)
	byPID, fresh := map[int]job.Tag{}, map[job.ID]job.Tag{}
	for _, m := range members {
		tag := byPID[m.PPID]
		switch {
		case m.Tag.OfRun():
			continue
		// Another stop may be following this tag, and this one can follow it too.
		case m.Tag.Adopted() && follows(m.Tag):
			byPID[m.PID] = m.Tag
			continue
		case tag == 0:
			tag = job.AdoptedTag(a.Selection, m.ID)
		}
		byPID[m.PID] = tag
		fresh[m.ID] = tag
	}
	return fresh
}
