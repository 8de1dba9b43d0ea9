package job

import (
	"errors"
	"maps"
	"slices"
)

// Interest says which processes a scan must return; their descendants come
// with them. It only rules processes out, cheaply. Whether one that passes
// belongs to a job is decided afterwards.
type Interest struct {
	PIDs []int
	// Leaders selects the process groups and sessions with these ids.
	Leaders []int
	// Cgroups selects what runs in and beneath these cgroup v2 folders.
	Cgroups []string
	// CgroupText selects by a substring of /proc/PID/cgroup.
	CgroupText []string
	// Tags selects every role of these runs; AnyTag, of all runs.
	Tags   []Tag
	AnyTag bool
	// Adopted selects whatever a stop has tagged.
	Adopted bool
	// Env selects by how an environment entry starts, such as "RUN_ID=".
	Env []string
	// ContainerEnv adds the containers that the caller can ask about, each with its variables.
	ContainerEnv bool
	// Text selects by a substring of the command line.
	Text       []string
	UIDs, GIDs []int
	// Anonymous selects such processes if they write to a file, and Folders if
	// their working folder or the source of a mount contains one of these texts.
	Anonymous bool
	Folders   []string
	// Dying selects such processes.
	Dying bool
	// Holders selects whatever has an accelerator open or mapped.
	Holders bool

	// Holds asks which accelerators each selected process holds.
	Holds bool
	// Full asks for the owner and environment even of a process whose tag
	// already settles where it belongs.
	Full bool
}

// Union returns an interest in everything that a or b selects.
func (a Interest) Union(b Interest) Interest {
	return Interest{
		PIDs:         slices.Concat(a.PIDs, b.PIDs),
		Leaders:      Union(a.Leaders, b.Leaders),
		Cgroups:      Union(a.Cgroups, b.Cgroups),
		CgroupText:   Union(a.CgroupText, b.CgroupText),
		Tags:         Union(a.Tags, b.Tags),
		AnyTag:       a.AnyTag || b.AnyTag,
		Adopted:      a.Adopted || b.Adopted,
		Env:          Union(a.Env, b.Env),
		ContainerEnv: a.ContainerEnv || b.ContainerEnv,
		Text:         Union(a.Text, b.Text),
		UIDs:         Union(a.UIDs, b.UIDs),
		GIDs:         Union(a.GIDs, b.GIDs),
		Anonymous:    a.Anonymous || b.Anonymous,
		Folders:      Union(a.Folders, b.Folders),
		Dying:        a.Dying || b.Dying,
		Holders:      a.Holders || b.Holders,
		Holds:        a.Holds || b.Holds,
		Full:         a.Full || b.Full,
	}
}

// Union returns a, followed by what only b has.
func Union[T comparable](a, b []T) []T {
	all := slices.Clone(a)
	for _, item := range b {
		if !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}

// Counters say how far the kernel has got in making processes. Each is 0 where it does not tell.
type Counters struct {
	// PID is the one that was handed out last.
	PID int
	// Forks counts all processes and threads since boot. It is read only for an interest in Leaders.
	Forks uint64
}

// HandedOut reports whether pid has been given to a process between these counters and later ones.
// With sure false, the PIDs may have wrapped around, so that any of them may have been.
func (c Counters) HandedOut(pid int, later Counters) (handedOut, sure bool) {
	// A lap has 32,768 PIDs or more by default, less those that are in use.
	const halfALap = 1 << 14
	sure = c.PID != 0 && c.PID <= later.PID && later.Forks-c.Forks < halfALap
	return c.PID < pid && pid <= later.PID, sure
}

// Snapshot is the result of one scan.
type Snapshot struct {
	// Processes is in order of PID.
	Processes []*Process
	// Unsettled means that processes were born faster than the scan could
	// follow, so finding nothing proves nothing.
	Unsettled bool
	// Gaps lists every read that failed, got stuck or was refused.
	Gaps []Gap
	// Unread are the PIDs that a failed read has kept out of the snapshot.
	Unread []int
	// DeadServers are the tmux and screen servers that its processes name, and that have exited.
	DeadServers []int
	// First and Last are the kernel's counters when the scan began and when it ended.
	First, Last Counters
	// Began is when the scan did, on the scale of start times.
	Began uint64

	byPID    map[int]*Process
	children map[int][]*Process
}

// NewSnapshot indexes processes by PID and by parent.
func NewSnapshot(processes []*Process) *Snapshot {
	slices.SortFunc(processes, func(a, b *Process) int { return a.PID - b.PID })
	s := &Snapshot{
		Processes: processes,
		byPID:     make(map[int]*Process, len(processes)),
		children:  map[int][]*Process{},
	}
	for _, p := range processes {
		s.byPID[p.PID] = p
	}
	for _, p := range processes {
		if parent := s.Parent(p); parent != nil {
			s.children[parent.PID] = append(s.children[parent.PID], p)
		}
	}
	return s
}

// Complete reports whether a process that the scan was asked for, and did not find, is dead.
func (s *Snapshot) Complete() bool { return !s.Unsettled && !ReadFailed.In(s.Gaps) }

// Failure returns an error if any read of the scan has failed.
func (s *Snapshot) Failure() error {
	for _, gap := range s.Gaps {
		if gap.Kind == ReadFailed {
			return errors.New(gap.Text)
		}
	}
	return nil
}

// Get returns the process with this PID, or nil.
func (s *Snapshot) Get(pid int) *Process { return s.byPID[pid] }

// Has reports whether this very process was seen alive.
func (s *Snapshot) Has(id ID) bool {
	p := s.byPID[id.PID]
	return p != nil && p.ID == id
}

// Parent returns p's parent if the snapshot holds it. A "parent" younger than
// its child is a reused PID.
func (s *Snapshot) Parent(p *Process) *Process {
	if parent := s.byPID[p.PPID]; parent != nil && parent != p && parent.Start <= p.Start {
		return parent
	}
	return nil
}

// Beneath returns a snapshot of the given processes and their descendants.
func (s *Snapshot) Beneath(seeds []*Process) *Snapshot {
	seen := map[int]bool{}
	var all []*Process
	for queue := slices.Clone(seeds); len(queue) > 0; queue = queue[1:] {
		if p := queue[0]; !seen[p.PID] {
			seen[p.PID] = true
			all = append(all, p)
			queue = append(queue, s.children[p.PID]...)
		}
	}
	return s.having(all)
}

// With returns the snapshot with other versions of some of its processes, and more gaps.
func (s *Snapshot) With(changed []*Process, gaps []Gap) *Snapshot {
	byPID := maps.Clone(s.byPID)
	for _, p := range changed {
		byPID[p.PID] = p
	}
	next := s.having(slices.Collect(maps.Values(byPID)))
	next.Gaps = slices.Concat(s.Gaps, gaps)
	return next
}

func (s *Snapshot) having(processes []*Process) *Snapshot {
	part := NewSnapshot(processes)
	part.Unsettled = s.Unsettled
	part.Gaps = s.Gaps
	part.First = s.First
	part.Last = s.Last
	part.Began = s.Began
	part.Unread = s.Unread
	part.DeadServers = s.DeadServers
	return part
}

// Children returns p's children.
func (s *Snapshot) Children(p *Process) []*Process { return s.children[p.PID] }
