// Package condor recognises HTCondor's jobs by all the means that HTCondor
// itself uses, and asks each job's own schedd about it.
package condor

import (
	"cmp"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// Kind is how HTCondor's jobs are written: condor:12.0.
const Kind job.Kind = "condor"

const (
	ancestorPrefix = "_CONDOR_ANCESTOR_"
	// wrapperVar is where the shipped job wrapper keeps the GlobalJobId, which
	// would otherwise vanish with the scratch folder.
	wrapperVar = "QUENCH_CONDOR_JOB"
	maxAd      = 4 << 20
)

// Condor implements job.Authority.
type Condor struct {
	runner  *child.Runner
	machine job.Machine

	mu sync.Mutex
	// slots are the executions that are in sight, by their scope.
	slots    map[string]*slot
	tracking *tracking
	leaders  []int
}

// slot is one execution of a job on this machine: all that one starter began.
type slot struct {
	starter int
	// uid is whose variables or files have told the rest.
	uid int
	// id is CLUSTER.PROC, and ad the rest that is known; both outlive the file.
	id      string
	ad      map[string]string
	scratch string
}

// New returns the authority.
func New(runner *child.Runner, machine job.Machine) *Condor {
	return &Condor{runner: runner, machine: machine}
}

// Traits implements job.Authority.
func (*Condor) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Launcher = job.Launcher{Kind: Kind, Daemon: "condor_starter", Variable: "_CONDOR_SCRATCH_DIR"}
	return traits
}

// Interest implements job.Authority.
func (c *Condor) Interest() job.Interest {
	c.mu.Lock()
	defer c.mu.Unlock()
	want := job.Interest{
		Env:     []string{"_CONDOR_JOB_AD=", "_CONDOR_SCRATCH_DIR=", "CONDOR_STARTER_PID=", ancestorPrefix},
		Leaders: c.leaders,
	}
	if c.tracking != nil {
		want.GIDs = c.tracking.gids
		want.UIDs = c.tracking.uids
	}
	return want
}

func isDaemon(p *job.Process) bool {
	name, ok := strings.CutPrefix(p.Comm, "condor_")
	// The kernel cuts a process's name to 15 bytes.
	daemons := []string{
		"master", "startd", "starter", "procd", "shared_p", "schedd", "shadow", "collecto", "negotiat", "credd",
	}
	return ok && slices.Contains(daemons, name)
}

// ancestry reads the markers _CONDOR_ANCESTOR_<parent>=<child>:<time>:<n>.
func ancestry(p *job.Process) map[int]int {
	if _, marked := p.Env.After(ancestorPrefix); !marked {
		return nil
	}
	children := map[int]int{}
	for entry := range strings.SplitSeq(string(p.Env), "\x00") {
		if rest, ok := strings.CutPrefix(entry, ancestorPrefix); ok {
			parent, value, _ := strings.Cut(rest, "=")
			child, _, _ := strings.Cut(value, ":")
			children[number(parent)] = number(child)
		}
	}
	return children
}

func number(text string) int {
	n, _ := strconv.ParseUint(text, 10, 31)
	return int(n)
}

// scratchOf returns the job's folder, if p names it.
func scratchOf(p *job.Process) string {
	if ad := p.Env.Get("_CONDOR_JOB_AD"); ad != "" {
		return path.Dir(ad)
	}
	return p.Env.Get("_CONDOR_SCRATCH_DIR")
}

// starterOf returns the PID of the starter that p's variables name, or 0.
func starterOf(p *job.Process) int {
	_, dir, _ := strings.Cut(scratchOf(p), "/dir_")
	dir, _, _ = strings.Cut(dir, "/")
	return cmp.Or(number(p.Env.Get("CONDOR_STARTER_PID")), number(dir))
}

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
	for _, means := range []func(*job.Process){r.byVariables, r.byStarter, r.byAncestry, r.byGroup} {
		for _, p := range snapshot.Processes {
			if r.scopes[p.PID] == "" && !isDaemon(p) {
				means(p)
			}
		}
	}
	if c.tracking == nil && (len(r.slots) > 0 || slices.ContainsFunc(snapshot.Processes, isDaemon)) {
		c.tracking = c.readTracking()
	}
	if c.tracking != nil {
		hasGroup := func(p *job.Process, gid int) bool { return slices.Contains(p.Groups, gid) }
		hasAccount := func(p *job.Process, uid int) bool { return p.UID == uid }
		r.byTracking(job.ByGID, c.tracking.gids, hasGroup)
		r.byTracking(job.ByAccount, c.tracking.uids, hasAccount)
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
	if starter == 0 && scratch == "" {
		return
	}
	scope := strconv.Itoa(starter) + " " + scratch
	if starter == 0 { // in containers, every job's folder has the same path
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
}

// inRoot is a path as p sees it, which in a container is not as quench does.
func inRoot(p *job.Process, file string) string {
	return "/proc/" + strconv.Itoa(p.PID) + "/root" + file
}

func (r *pass) readAd(p *job.Process, s *slot) {
	data, err := authority.ReadAs(r.machine, p, func() ([]byte, error) {
		file := inRoot(p, cmp.Or(p.Env.Get("_CONDOR_JOB_AD"), s.scratch+"/.job.ad"))
		data, _, err := records.Files{}.Read(file, maxAd)
		return data, err
	})
	ad := map[string]string{}
	for line := range strings.Lines(string(data)) {
		key, value, _ := strings.Cut(line, "=")
		ad[strings.ToLower(strings.TrimSpace(key))] = strings.Trim(strings.TrimSpace(value), `"`)
	}
	if err == nil && authority.IsNumber(ad["clusterid"]) && authority.IsNumber(ad["procid"]) {
		s.id = ad["clusterid"] + "." + ad["procid"]
		s.ad = map[string]string{"globaljobid": ad["globaljobid"], "jobcurrentstartdate": ad["jobcurrentstartdate"]}
	}
}

func (s *slot) setGlobalID(global string) {
	if parts := strings.Split(global, "#"); len(parts) == 3 && validID(parts[1]) {
		s.id = parts[1]
		s.ad = map[string]string{"globaljobid": global}
	}
}

func (r *pass) byStarter(p *job.Process) {
	for above := r.snapshot.Parent(p); above != nil; above = r.snapshot.Parent(above) {
		if scope := r.scopes[above.PID]; scope != "" {
			r.place(p, scope, 0, job.ByLineage)
			return
		}
		if above.Comm == "condor_starter" {
			scope, _ := r.scopeOfStarter(above.PID, p)
			r.place(p, scope, above.PID, job.ByLineage)
			return
		}
	}
}

// byAncestry needs the marker's parent to be a starter: daemons have markers too.
func (r *pass) byAncestry(p *job.Process) {
	markers := ancestry(p)
	for parent, child := range markers {
		scope, known := r.scopeOfStarter(parent, p)
		above := r.machine.Read(parent)
		liveStarter := above != nil && above.Comm == "condor_starter" && above.Start <= p.Start
		if parent > 0 && known || liveStarter {
			r.place(p, scope, parent, job.ByMarker)
			return
		}
		if _, forked := markers[child]; forked && above != nil && above.Comm == "condor_startd" {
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
