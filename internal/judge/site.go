package judge

import (
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Site is where a run began, as seen from here.
type Site int

// The sites. The zero value authorises nothing.
const (
	// Away is another machine or container, for all that is known.
	Away Site = iota
	// Here is this very process table, whatever the machine was called then.
	Here
	// Deserted is an earlier boot of this machine, or an earlier start of this container.
	Deserted
)

// SiteFacts is what tells where an open run began.
type SiteFacts struct {
	Run      job.Run
	Here     job.Place
	Hardware job.Hardware
	Booted   time.Time
	// Lease is what the run's lease says of its keepers, and Kept whether one is alive in this process table.
	Lease job.Liveness
	Kept  bool
}

// Locate never goes by a host name alone.
func Locate(f SiteFacts) Site {
	run := f.Run
	sameName, sameBoot := run.Host == f.Here.Host, run.Boot == f.Here.Boot
	sameTable := sameBoot && run.PIDNamespace == f.Here.PIDNamespace
	switch {
	case run.Place == f.Here || sameTable && run.Boot != "" && f.Kept:
		return Here
	case f.Lease == job.Alive:
		return Away
	// Machines that are restored from one snapshot have the same boot id, so a new name needs the lease too.
	case sameTable && run.Boot != "" && f.Lease == job.Dead && !run.Hardware.Differs(f.Hardware):
		return Here
	case sameBoot && sameName && f.Lease == job.Dead:
		return Deserted
	case sameBoot || run.Hardware.Differs(f.Hardware):
		return Away
	case sameName && f.Lease == job.Dead:
		return Deserted
	// No earlier boot of this machine can have started a run since this one began.
	case (sameName || run.Hardware.Is(f.Hardware)) && run.Started.Before(f.Booted):
		return Deserted
	}
	return Away
}

// Elsewhere reports whether a run that has been located is another machine's or container's to conclude.
func Elsewhere(run job.Run, here job.Place) bool { return run.Place != here && !run.Deserted }

// Whereabouts says where a run began that is Elsewhere.
func Whereabouts(run job.Run, here job.Place) string {
	switch {
	case run.Host != here.Host:
		return "began on " + run.Host
	case run.Boot != here.Boot:
		return "began on another machine that is also called " + run.Host
	}
	return "began in another PID namespace"
}

// DesertedGaps returns the doubt about a run whose container seems to have been restarted.
// If the container lives on beside this one, and has only lost its keepers, so may the job.
func DesertedGaps(run job.Run, here job.Place) []job.Gap {
	// The first PID namespace shows the processes of all others.
	const firstNamespace = 0xEFFFFFFC
	if !run.Deserted || run.Boot != here.Boot || run.WasInit || here.PIDNamespace == firstNamespace {
		return nil
	}
	const text = "%s began in another container of this name, whose keepers are dead; " +
		"its processes went with that container, unless it still runs"
	return []job.Gap{job.NotAsked.Gap(fmt.Sprintf(text, run.ID.Name()))}
}
