package job

import (
	"fmt"
	"slices"
	"strings"
)

// Consent is a plan that the user has agreed to, in a form that can be sent to
// other nodes. It holds the id of each job, and one entry for each node that
// lists the processes shown there. An older quench takes such an entry for the
// id of a job that it does not have.
type Consent []string

func shownPrefix(place Place) string {
	return fmt.Sprintf("shown %q %s %d:", place.Host, place.Boot, place.PIDNamespace)
}

// Shown returns the entry of a Consent that covers these processes of one node.
func Shown(place Place, processes []ID) string {
	var entry strings.Builder
	entry.WriteString(shownPrefix(place))
	for _, id := range processes {
		fmt.Fprintf(&entry, " %d.%d", id.PID, id.Start)
	}
	return entry.String()
}

// Covers reports whether the job with this id was in the plan.
func (c Consent) Covers(id string) bool { return slices.Contains(c, id) }

// Processes returns the processes that were shown on one node. It reports false
// if the consent says nothing about them, as that of an older quench does not.
func (c Consent) Processes(place Place) (shown []ID, listed bool) {
	for _, entry := range c {
		list, isOurs := strings.CutPrefix(entry, shownPrefix(place))
		if !isOurs {
			continue
		}
		listed = true
		for word := range strings.FieldsSeq(list) {
			var id ID
			if _, err := fmt.Sscanf(word, "%d.%d", &id.PID, &id.Start); err == nil {
				shown = append(shown, id)
			}
		}
	}
	return shown, listed
}
