package job

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
)

// Variables that quench sets for the processes it starts.
const (
	// MarkerVar carries the run's id to every process of the job.
	MarkerVar = "QUENCH_RUN"
	// MPIMarkerVar mirrors it: Open MPI forwards only OMPI_* to other nodes.
	MPIMarkerVar = "OMPI_QUENCH_RUN"
	// DeepSpeedMarkerVar mirrors it too: of the few prefixes that DeepSpeed forwards, PYTHON is one.
	DeepSpeedMarkerVar = "PYTHON_QUENCH_RUN"
	// OriginVar carries the run's Origin.
	OriginVar = "QUENCH_RUN_FROM"
	// HookVar marks the helpers of a run, which are not part of its job.
	HookVar = "QUENCH_HOOK_OF"
	// HookPIDVar has the PID of a hook's first process.
	HookPIDVar = "QUENCH_HOOK_PID"
	// AttemptVar counts the job's starts, from 1.
	AttemptVar = "QUENCH_ATTEMPT"
	// StepVar marks the Slurm steps that carry quench to a node.
	StepVar = "QUENCH_NODE_STEP"
)

// GuardCommand is the hidden subcommand that a guard runs.
const GuardCommand = "__guard"

// MaxNameLength keeps a run's files within the limit on file names.
const MaxNameLength = 128

// RunID is NAME@TOKEN. The token tells apart runs that had the same name.
type RunID string

// Name is the part before the token.
func (id RunID) Name() string {
	name, _, _ := strings.Cut(string(id), "@")
	return name
}

// TagMeant returns the run's tag, also for an id that Tag.ID has made up.
func (id RunID) TagMeant() Tag {
	var tag Tag
	if _, err := fmt.Sscanf(string(id), "tag@%x", &tag); err == nil && tag.ID() == id {
		return tag
	}
	return id.Tag()
}

// Called reports whether the run has this name or id.
func (id RunID) Called(name string) bool {
	if id.Name() != "tag" {
		return name == string(id) || name == id.Name()
	}
	tag := id.TagMeant()
	return name == string(id) || tag.NameHash() == NameHash(name) || tag == RunID(name).Tag()
}

// Valid reports whether id has the form NAME@TOKEN. Ids are read from other
// processes, and only a valid one is safe in a path.
func (id RunID) Valid() bool {
	name, token, ok := strings.Cut(string(id), "@")
	return ok && CheckName(name) == nil && CheckName(token) == nil
}

// MarkerVars returns the marker and its mirrors.
func MarkerVars() []string { return []string{MarkerVar, MPIMarkerVar, DeepSpeedMarkerVar} }

// Markers returns those variables as they are set for a run. With no id, they are how each entry starts.
func Markers(id RunID) (entries []string) {
	for _, key := range MarkerVars() {
		entries = append(entries, key+"="+string(id))
	}
	return entries
}

// Marker returns the id of the run that p says it belongs to, or "".
func (p *Process) Marker() RunID {
	for _, key := range MarkerVars() {
		if value := p.Env.Get(key); value != "" {
			return RunID(value)
		}
	}
	return ""
}

// CheckName says why name cannot name a run.
func CheckName(name string) error {
	if name == "" {
		return errors.New("the name is empty")
	}
	if len(name) > MaxNameLength {
		return fmt.Errorf("the name has %d characters; the limit is %d", len(name), MaxNameLength)
	}
	for _, r := range name {
		letter := r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z'
		if !letter && (r < '0' || r > '9') && !strings.ContainsRune("._-", r) {
			return fmt.Errorf("the name %q contains %q; use letters, digits and ._-", name, r)
		}
	}
	return nil
}

// Tag is the value of a process's soft RLIMIT_LOCKS. Linux ignores that limit
// but hands it down through fork and exec, so it labels a process in a way
// that a cleared environment or a new namespace does not remove.
//
// From the top: 6 fixed bits, 3 for the role, 31 from the run's name, 24 from
// its whole id. The name has bits of its own so that a run can be found by
// name when its records, its supervisor and its environment are all lost.
// The zero Tag means untagged.
type Tag uint64

// Label is a run's tag as one user wears it. Anyone can copy a tag, so it counts only for its own user.
type Label struct {
	UID int
	Tag Tag
}

// Label returns the label of the run whose tag the process has.
func (p *Process) Label() Label { return Label{p.UID, p.Tag.Run()} }

// Covers reports whether p is of the run with this label. Root's job may run as anyone.
func (l Label) Covers(p *Process) bool {
	return p.Tag.OfRun() && p.Tag.Run() == l.Tag && (p.UID == l.UID || p.UID == NoUID || l.UID <= 0)
}

// Role is what a tagged process does for its run.
type Role uint8

// The roles. Their numbers are read from processes that earlier releases
// started, so they never change.
const (
	RoleMember Role = iota
	RoleSupervisor
	RoleDetached // a supervisor that outlives the job that started it
	RoleGuard
	RoleHook
	RoleAdopted // labelled by a stop, in a job that quench did not start
)

const (
	tagMagic   = 0b011101
	magicShift = 58
	roleShift  = 55
	roleMask   = Tag(7) << roleShift
	nameShift  = 24
	nameBits   = 31
)

// Tag returns the tag of the run's members.
func (id RunID) Tag() Tag {
	return tagMagic<<magicShift | Tag(NameHash(id.Name()))<<nameShift | Tag(hashBits(string(id), nameShift))
}

// NameHash is the part of a tag that depends on the name alone.
func NameHash(name string) uint32 { return hashBits(name, nameBits) }

// ReplacingHash stands for the runs that are waiting to replace the one with this name.
func ReplacingHash(name string) uint32 { return NameHash(name + "\x00replacing") }

func hashBits(text string, bits int) uint32 {
	sum := sha256.Sum256([]byte(text))
	return binary.BigEndian.Uint32(sum[:]) >> (32 - bits)
}

// TagOf returns the tag that a limit stands for, or 0 for an ordinary limit.
func TagOf(limit uint64) Tag {
	if limit>>magicShift != tagMagic {
		return 0
	}
	return Tag(limit)
}

// As returns the tag of the same run with another role.
func (t Tag) As(role Role) Tag { return t&^roleMask | Tag(role)<<roleShift }

// Role is the part that the tagged process plays.
func (t Tag) Role() Role { return Role(t & roleMask >> roleShift) }

// Run is the same for every role of one run.
func (t Tag) Run() Tag { return t &^ roleMask }

// ID stands in for the id of a run that is known only by its tag.
func (t Tag) ID() RunID { return RunID(fmt.Sprintf("tag@%016x", uint64(t))) }

// NameHash is the hash of the run's name.
func (t Tag) NameHash() uint32 { return uint32(t>>nameShift) & (1<<nameBits - 1) }

// OfRun reports whether a run, rather than a stop, put the tag there.
func (t Tag) OfRun() bool { return t != 0 && t.Role() != RoleAdopted }

// Keeper reports whether the tag is a supervisor's or a guard's.
func (t Tag) Keeper() bool {
	role := t.Role()
	return role == RoleSupervisor || role == RoleDetached || role == RoleGuard
}
