package condor

import (
	"cmp"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// pass is one Recognise.
type pass struct {
	*Condor
	snapshot *job.Snapshot
	slots    map[string]*slot
	scopes   map[int]string
	evidence map[int][]job.Evidence
	// groups holds the scope of each job's first process group.
	groups map[int]string
	// read holds the slots whose ad has been read in this pass.
	read map[*slot]bool
}

func (r *pass) place(p *job.Process, scope string, starter int, by job.Evidence) *slot {
	if r.slots[scope] == nil {
		r.slots[scope] = &slot{starter: starter, uid: p.UID}
		if earlier := r.Condor.slots[scope]; earlier != nil && earlier.uid == p.UID {
			r.slots[scope] = earlier
		}
	}
	r.scopes[p.PID] = scope
	r.evidence[p.PID] = []job.Evidence{by}
	return r.slots[scope]
}

// scopeOfStarter returns the one slot that a starter is known to have begun.
func (r *pass) scopeOfStarter(pid int, p *job.Process) (scope string, known bool) {
	for _, scope := range slices.Sorted(maps.Keys(r.slots)) {
		if s := r.slots[scope]; s.starter == pid && s.speaksFor(p) {
			return scope, true
		}
	}
	return r.ownScope(strconv.Itoa(pid)+" ", p), false
}

// speaksFor reports whether what is known of a slot holds for p. Anyone can copy a job's variables, and forge its ad.
func (s *slot) speaksFor(p *job.Process) bool { return s.uid == p.UID || s.uid == 0 }

// ownScope returns a scope for p alone, if another user has taken the one that p names.
func (r *pass) ownScope(scope string, p *job.Process) string {
	if s := r.slots[scope]; s != nil && !s.speaksFor(p) && r.scopes[p.PPID] != scope {
		return scope + " uid-" + strconv.Itoa(p.UID)
	}
	return scope
}

// Recognise implements job.Authority.
func (c *Condor) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &pass{
		Condor:   c,
		snapshot: snapshot,
		slots:    map[string]*slot{},
		scopes:   map[int]string{},
		evidence: map[int][]job.Evidence{},
		groups:   map[int]string{},
		read:     map[*slot]bool{},
	}
	c.leaders = nil
	// The stronger means go first, and the weaker take what is left.
	for _, means := range []func(*job.Process){
		r.byVariables, r.byStarter, r.byAncestry, r.byGroup, r.byFolder, r.byHistory,
	} {
		for _, p := range snapshot.Processes {
			if r.scopes[p.PID] == "" && !isDaemon(p) {
				means(p)
			}
		}
	}
	r.byTracking(job.ByCgroup, slotCgroup)
	if c.tracking == nil && (len(r.slots) > 0 || slices.ContainsFunc(snapshot.Processes, isDaemon)) {
		c.tracking = c.readTracking()
	}
	if c.tracking != nil {
		r.byTracking(job.ByGID, c.tracking.groupOf)
		r.byTracking(job.ByAccount, c.tracking.accountOf)
	}
	// Another scan may be of a part of the machine, so slots are dropped only when there are many.
	if c.slots == nil || len(c.slots) > 4*len(r.slots)+1000 {
		c.slots = map[string]*slot{}
	}
	maps.Copy(c.slots, r.slots)
	return authority.Each(snapshot, c.machine, func(p *job.Process) (job.Recognition, bool) {
		scope := r.scopes[p.PID]
		if scope == "" {
			return job.Recognition{}, isDaemon(p)
		}
		s := r.slots[scope]
		id := s.id
		if id == "" && s.starter != 0 {
			id = "starter-" + strconv.Itoa(s.starter)
		}
		id = cmp.Or(id, strings.TrimSpace(strings.TrimPrefix(scope, "0 ")))
		found := authority.Recognised(Kind, id, r.evidence[p.PID]...)
		found.Scope = scope
		found.Nameless = s.id == ""
		return found, true
	})
}

func (r *pass) byVariables(p *job.Process) {
	starter, scratch := starterOf(p), scratchOf(p)
	if starter == 0 && (scratch == "" || scratch == unknownScratch) {
		return
	}
	scope := strconv.Itoa(starter) + " " + scratch
	scheddJob := scheddJobOf(p)
	if starter == 0 && scheddJob == "" { // In containers, every job's folder has the same path.
		mounts, _ := os.Readlink("/proc/" + strconv.Itoa(p.PID) + "/ns/mnt")
		scope += " " + mounts
	}
	s := r.place(p, r.ownScope(scope, p), starter, job.ByMarker)
	s.scratch = scratch
	// The ad is read again in each pass, because a starter's PID can be reused,
	// and the folder is named after that PID.
	if scratch != "" && !r.read[s] {
		r.read[s] = true
		r.readAd(p, s)
	}
	if first := ancestry(p)[starter]; first > 1 && first == p.PGID {
		r.leaders = job.Union(r.leaders, []int{first})
		r.groups[first] = r.scopes[p.PID]
	}
	if s.id == "" {
		s.setGlobalID(p.Env.Get(wrapperVar))
	}
	if scheddJob != "" {
		s.id = scheddJob
		s.ofSchedd = true
	}
}

func (r *pass) byStarter(p *job.Process) {
	top := p
	for above := r.snapshot.Parent(p); above != nil && above.Comm != starterDaemon; above = r.snapshot.Parent(above) {
		if scope := r.scopes[above.PID]; scope != "" {
			r.place(p, scope, 0, job.ByLineage)
			return
		}
		top = above
	}
	// Only root's scan finds a starter, by its variables.
	starter := r.snapshot.Parent(top)
	if starter == nil && (slotCgroup(p) != "" || len(p.Folders) > 0) {
		starter = r.machine.Read(top.PPID)
	}
	if starter != nil && starter.Comm == starterDaemon {
		scope, _ := r.scopeOfStarter(starter.PID, p)
		r.findAd(p, r.place(p, scope, starter.PID, job.ByLineage))
	}
}

// findAd reads the ad of a job whose processes have all shed their variables, in its live starter's folder.
func (r *pass) findAd(p *job.Process, s *slot) {
	if s.scratch != "" || r.read[s] || r.executeFolder() == "" {
		return
	}
	r.read[s] = true
	guess := slot{scratch: path.Clean(r.executeFolder()) + folderPrefix + strconv.Itoa(s.starter)}
	r.readAd(p, &guess)
	if guess.id != "" {
		s.id = guess.id
		s.globalID = guess.globalID
		s.began = guess.began
	}
}

// byAncestry needs the marker's parent to be a starter: daemons have markers too.
func (r *pass) byAncestry(p *job.Process) {
	markers := ancestry(p)
	for parent, child := range markers {
		scope, known := r.scopeOfStarter(parent, p)
		above := r.machine.Read(parent)
		liveStarter := above != nil && above.Comm == starterDaemon && above.Start <= p.Start
		if parent > 0 && known || liveStarter {
			r.place(p, scope, parent, job.ByMarker)
			return
		}
		if _, forked := markers[child]; forked && above != nil && above.Comm == startdDaemon {
			scope, _ = r.scopeOfStarter(child, p)
			r.place(p, scope, child, job.ByMarker)
			return
		}
	}
}

// byGroup takes the process group of the job's first process, which the starter's marker names.
func (r *pass) byGroup(p *job.Process) {
	if scope := r.groups[p.PGID]; scope != "" && r.slots[scope].speaksFor(p) {
		r.place(p, scope, 0, job.ByGroup)
	}
}
