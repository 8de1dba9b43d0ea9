package sge

import (
	"cmp"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// mark is the job that a process belongs to. Its scope is the spool of the execd that started the job.
type mark struct {
	job.Recognition
	task task
	// over means that it is nameless, but cannot be of any job that runs here.
	over bool
}

func (m mark) by(evidence ...job.Evidence) mark {
	m.Evidence = evidence
	return m
}

// markOf reads a process's variables.
func markOf(p *job.Process) (mark, bool) {
	spool, rest, _ := strings.Cut(p.Env.Get(spoolVar), "/active_jobs/")
	folder, _, _ := strings.Cut(rest, "/") // A part of a parallel job has a folder of its own in there.
	t, indexed, ok := parseID(folder)
	// Scripts unset SGE_TASK_ID, or set it by hand to run one task outside an array.
	inArray := authority.IsNumber(cmp.Or(p.Env.Get("SGE_TASK_FIRST"), p.Env.Get("SGE_TASK_ID")))
	found := authority.Recognised(Kind, t.id(inArray), job.ByMarker)
	found.Scope = path.Clean(spool)
	return mark{Recognition: found, task: t}, ok && indexed
}

// Recognise implements job.Authority.
func (g *GridEngine) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.learn(snapshot)
	s := sight{snapshot: snapshot, spool: g.node.spool, placed: g.placed, groups: map[int]int{}}
	for _, p := range snapshot.Processes {
		if gid := extraGroup(p, g.node.gids); gid != 0 && !g.isNamed(gid) {
			s.groups[p.PID] = gid
		}
	}
	isShepherd := func(p *job.Process) bool { return p.Comm == shepherd }
	if len(s.groups) > 0 || slices.ContainsFunc(snapshot.Processes, isShepherd) {
		s.active, s.complete = g.readActive(g.node.spool)
	}
	marks := s.marks()
	g.remember(snapshot, marks)
	return authority.Each(snapshot, g.machine, func(p *job.Process) (job.Recognition, bool) {
		m, marked := marks[p.PID]
		return m.Recognition, marked || isDaemon(p)
	})
}

// learn reads this machine's settings once Grid Engine has been seen at work on it.
func (g *GridEngine) learn(snapshot *job.Snapshot) {
	var named []cell
	seen := false
	for _, p := range snapshot.Processes {
		_, marked := markOf(p)
		runsJobs := p.Comm == execd || p.Comm == shepherd
		seen = seen || marked || runsJobs
		switch c := cellIn(p.Env.Get); {
		case c.root == "":
		case runsJobs && p.UID == 0:
			g.served = job.Union(g.served, []cell{c})
		case marked && p.UID == os.Geteuid():
			named = job.Union(named, []cell{c})
		}
	}
	if seen && time.Since(g.node.read) > settingsLife {
		clear(g.named)
		g.readNode(slices.Concat(g.served, named, []cell{cellIn(os.Getenv)})[0])
	}
}

func (g *GridEngine) remember(snapshot *job.Snapshot, marks map[int]mark) {
	// A scan may be of a part of the machine, so what it lacks is dropped only when there is much.
	if len(g.placed) > 4*len(marks)+1000 {
		maps.DeleteFunc(g.placed, func(id job.ID, _ mark) bool { return !snapshot.Has(id) })
	}
	if len(g.over) > 4*len(marks)+1000 {
		clear(g.over)
	}
	for pid, m := range marks {
		if m.Nameless {
			g.over[snapshot.Get(pid).ID] = m.over
		}
		if !m.Nameless && !slices.Contains(m.Evidence, job.ByMarker) {
			g.placed[snapshot.Get(pid).ID] = m
		}
	}
}

// sight is all that recognition rests on. Its methods do no I/O.
type sight struct {
	snapshot *job.Snapshot
	spool    string
	// groups has the extra group of each process that has one, by PID.
	groups map[int]int
	// active are the tasks that run here, and complete means that there are no others.
	active   []active
	complete bool
	placed   map[job.ID]mark
}

// marks returns the job of each process, by PID. The stronger means go first.
func (s sight) marks() map[int]mark {
	marks := map[int]mark{}
	for _, p := range s.snapshot.Processes {
		if s.snapshot.Parent(p) == nil {
			s.visit(p, nil, marks)
		}
	}
	s.byGroup(marks)
	return marks
}

// visit marks p and its descendants. Beneath a shepherd, all is that shepherd's job, whatever its variables say.
func (s sight) visit(p *job.Process, launched *mark, marks map[int]mark) {
	if s.isSitesScript(p) {
		for _, part := range s.snapshot.Beneath([]*job.Process{p}).Processes {
			marks[part.PID] = mark{}
		}
		return
	}
	own, marked := markOf(p)
	if !marked {
		own, marked = s.placed[p.ID]
	}
	parent := s.snapshot.Parent(p)
	first := parent != nil && parent.Comm == shepherd
	itsShepherd := func(a active) bool { return a.shepherd != nil && a.shepherd.PID == p.PPID }
	switch i := slices.IndexFunc(s.active, itsShepherd); {
	case isDaemon(p):
		launched = nil
	case i >= 0 && (!marked || own.task != s.active[i].task):
		launched = new(s.active[i].mark(s.spool))
	case marked && (first || i >= 0):
		launched = &own
	}
	switch {
	case isDaemon(p):
	case launched != nil && (!marked || own.Key != launched.Key):
		marks[p.PID] = launched.by(job.ByLineage)
	case marked:
		marks[p.PID] = own
	}
	for _, child := range s.snapshot.Children(p) {
		s.visit(child, launched, marks)
	}
}

// isSitesScript reports whether a shepherd has started p beside its job, as the prolog, the epilog or a terminate_method.
// Such a script has the job's variables. Until the job's own PID is known, the prolog is told by its lack of the job's group.
func (s sight) isSitesScript(p *job.Process) bool {
	return slices.ContainsFunc(s.active, func(a active) bool {
		isOther := a.script != p.PID && (a.script != 0 || s.groups[p.PID] == 0)
		return a.shepherd != nil && a.shepherd.PID == p.PPID && isOther
	})
}

func oldestFirst(a, b *job.Process) int { return cmp.Or(cmp.Compare(a.Start, b.Start), a.PID-b.PID) }
