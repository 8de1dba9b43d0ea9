package job

import "slices"

// Evidence is one reason why a process belongs to a job.
type Evidence string

// The kinds of evidence.
const (
	ByCgroup    Evidence = "cgroup"
	ByLineage   Evidence = "lineage"
	ByTag       Evidence = "tag"
	ByMarker    Evidence = "marker"
	ByGroup     Evidence = "group"
	BySession   Evidence = "session"
	ByGID       Evidence = "gid"
	ByAccount   Evidence = "account"
	ByArgument  Evidence = "argument"
	ByPID       Evidence = "pid"
	ByDevice    Evidence = "device"
	ByContainer Evidence = "container"
	ByClaim     Evidence = "claim"
	ByExec      Evidence = "exec"
	ByLogFile   Evidence = "log-file"
	BySighting  Evidence = "seen-earlier"
	ByFolder    Evidence = "folder"
)

// Member is a process with the evidence that ties it to a job.
type Member struct {
	*Process
	Evidence []Evidence
	// Claimed is about its latest claim of any row, even if that is released.
	Claimed Tenure
	// Vouched means that it has been matched by its own claim or command line, or
	// was found beneath a member that has. No daemon can have handed that on.
	Vouched bool
}

// InRun is a process, and the outermost run that it is cancelled with.
type InRun struct {
	*Process
	Run Label
}

// Exempt is a process that the evidence points at, but that is not signalled.
type Exempt struct {
	*Process
	Why    Exemption
	Reason string
}

// Exemption is the kind of reason for which a process is spared.
type Exemption int

// The reasons to spare a process.
const (
	// OfCaller is an ancestor of quench or a part of its pipeline.
	OfCaller Exemption = iota
	// Shared is a shared daemon, or runs beneath one.
	Shared
	// Separate was started by the job, but is another job.
	Separate
	// Bystander matches, but for a reason that proves nothing.
	Bystander
	// Suspect may well be the job's, but the evidence does not prove it.
	Suspect
	// Newcomer matches, but came after the consent or the verdict that allows the stop.
	Newcomer
)

// Membership is what one snapshot says about one job.
type Membership struct {
	// Members lists parents before their children.
	Members []Member
	Spared  []Exempt
	// Keepers are the supervisors and guards that were selected. Their runs
	// are cancelled whole, instead of being signalled piece by piece.
	Keepers []*Process
	// Inside are the processes of those runs, but for any other job that is in them.
	Inside []InRun
	// Others are matches that belong to a user whom the selection leaves out.
	Others []*Process
	// Gaps are what may hide a member, or has kept one from being taken.
	Gaps []Gap
}

// Empty reports whether there is nothing to stop.
func (m Membership) Empty() bool { return len(m.Members) == 0 && len(m.Keepers) == 0 }

// OnlyRuns reports whether the job is nothing but runs, which have teardowns of their own.
func (m Membership) OnlyRuns() bool { return len(m.Members) == 0 && len(m.Keepers) > 0 }

// IDs returns the members and the keepers.
func (m Membership) IDs() []ID {
	ids := make([]ID, 0, len(m.Members)+len(m.Keepers))
	for _, member := range m.Members {
		ids = append(ids, member.ID)
	}
	for _, keeper := range m.Keepers {
		ids = append(ids, keeper.ID)
	}
	return ids
}

// Processes returns the members, and the processes of the runs that go with them.
func (m Membership) Processes() []*Process {
	all := make([]*Process, 0, len(m.Members)+len(m.Inside))
	for _, member := range m.Members {
		all = append(all, member.Process)
	}
	for _, p := range m.Inside {
		all = append(all, p.Process)
	}
	return all
}

// Split returns the membership with only these of its members and keepers, and with only the others.
func (m Membership) Split(ids []ID) (in, out Membership) {
	part := func(listed bool) Membership {
		part := m
		part.Members = slices.DeleteFunc(slices.Clone(m.Members), func(member Member) bool {
			return slices.Contains(ids, member.ID) != listed
		})
		part.Keepers = slices.DeleteFunc(slices.Clone(m.Keepers), func(keeper *Process) bool {
			return slices.Contains(ids, keeper.ID) != listed
		})
		part.Inside = slices.DeleteFunc(slices.Clone(m.Inside), func(p InRun) bool {
			return !slices.ContainsFunc(part.Keepers, func(keeper *Process) bool { return keeper.Label() == p.Run })
		})
		return part
	}
	return part(true), part(false)
}

// Users is whose processes a selection covers.
type Users struct {
	All bool `json:"all"`
	UID int  `json:"uid"`
}

// Covers reports whether processes of uid are included.
func (u Users) Covers(uid int) bool { return u.All || u.UID == uid }

// Take reports whether a process is included.
func (u Users) Take(p *Process) bool {
	return u.Covers(p.UID) || p.LentTo != nil && u.Covers(*p.LentTo)
}
