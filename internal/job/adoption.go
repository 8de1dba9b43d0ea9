package job

// A stop tags the members of a job that quench did not start, so that what they
// fork while dying is found, by that stop or by the next. The 55 bits below such
// a tag's role say two things: which selection gave it, and which process is the
// ancestor of all that bear it.
const (
	selectionBits = 25
	// pidBits holds any PID that Linux can hand out.
	pidBits   = 22
	startBits = 8
)

// Lineage is the part of an adopted tag that names the ancestor of its bearers.
type Lineage uint32

// Lineage returns what stands for the process in the tags of its descendants.
func (id ID) Lineage() Lineage {
	return Lineage(id.PID&(1<<pidBits-1))<<startBits | Lineage(id.Start&(1<<startBits-1))
}

// PID is that of the ancestor.
func (l Lineage) PID() int { return int(l >> startBits) }

// AdoptedTag returns the tag that a selection gives to top and its descendants.
func AdoptedTag(selection string, top ID) Tag {
	payload := Tag(top.Lineage())<<selectionBits | Tag(hashBits(selection, selectionBits))
	return (tagMagic<<magicShift | payload).As(RoleAdopted)
}

// Adopted reports whether a stop put the tag there.
func (t Tag) Adopted() bool { return t != 0 && t.Role() == RoleAdopted }

// Lineage names the ancestor of the bearers of an adopted tag.
func (t Tag) Lineage() Lineage { return Lineage(t>>selectionBits) & (1<<(pidBits+startBits) - 1) }

// GivenBy reports whether an adopted tag is one of this selection's.
func (t Tag) GivenBy(selection string) bool {
	return selection != "" && uint32(t)&(1<<selectionBits-1) == hashBits(selection, selectionBits)
}

// movedOn is the selection of the tag that a claim gives.
const movedOn = "\x00moved on"

// MovedOnTag returns the tag for a pooled worker that has made a new claim since a stop has tagged it.
// It keeps the worker's lineage, so that a stop of the worker itself still finds what it forks.
func MovedOnTag(worker ID) Tag { return AdoptedTag(movedOn, worker) }

// OfMovedOn reports whether a tag has come from such a worker.
func (t Tag) OfMovedOn() bool { return t.Adopted() && t.GivenBy(movedOn) }
