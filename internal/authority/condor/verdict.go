package condor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// execution is a slot, and what this machine shows of it. A verdict follows from this and the schedd's ads.
type execution struct {
	slot
	host, slotName string
	// root means that the caller sees every process.
	root bool
	// starterLives is true where that is not known. attended means that the starter still has its daemon.
	starterLives, attended bool
	starterBegan           time.Time
	scratchGone            bool
	// firstLives is about the process that HTCondor has started, and dag means that this is DAGMan.
	firstLives, dag bool
	// adrift means that no process has a parent outside the job, but for init.
	adrift        bool
	inAnothersJob bool
}

// abandoned reports whether the starter has outlived its startd, as when the procd dies. It then stops nothing.
func (e execution) abandoned() bool { return e.starter != 0 && !e.attended && e.scratchGone }

// vacateTime reads MachineMaxVacateTime, such as "10 * 60". It is never less than that default.
func vacateTime(setting string) time.Duration {
	const usual, longest = 10 * time.Minute, 7 * 24 * time.Hour
	seconds := 1
	for factor := range strings.SplitSeq(setting, "*") {
		seconds = min(seconds*number(strings.TrimSpace(factor)), int(longest/time.Second))
	}
	return max(usual, time.Duration(seconds)*time.Second)
}

func (e execution) judge(ads []ad, vacateTime func() time.Duration) job.Answer {
	// The GlobalJobId has the time of submission, so a reused id differs in it.
	i := slices.IndexFunc(ads, func(a ad) bool {
		return a.id() == e.id && (e.globalID == "" || a.GlobalID == "" || a.GlobalID == e.globalID)
	})
	// The schedd that answers by default need not be the one that has started the job.
	sure := e.schedd() != "" || e.ofSchedd && !e.firstLives
	switch {
	case !sure && (i < 0 || ads[i].Status != running):
		return job.Failure(errors.New("its ad names no schedd, so there is no telling whom to ask"))
	case i < 0 && e.schedd() == "":
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "no longer in the queue"}
	case i < 0:
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "no longer in the queue of " + e.schedd()}
	}
	return e.judgeListed(ads[i], vacateTime)
}

func (e execution) judgeListed(a ad, vacateTime func() time.Duration) job.Answer {
	// killingTimeout is how long HTCondor gives its own hard kill.
	const killingTimeout = 30 * time.Second
	names := map[int]string{
		idle: "idle", running: "running", removed: "removed", completed: "completed", held: "held",
		transferring: "transferring output", suspended: "suspended",
	}
	answer := job.Answer{Verdict: job.Wanted, Why: names[a.Status]}
	if a.Entered > 0 {
		answer.EndedAt = time.Unix(a.Entered, 0)
	}
	if a.Started > 0 {
		answer.Began = time.Unix(int64(a.Started), 0)
	}
	atWork := e.starterLives && !e.abandoned()
	if e.ofSchedd {
		atWork = e.firstLives
	}
	switch {
	case answer.Why == "":
		return job.Failure(fmt.Errorf("its status %d is not one that quench knows", a.Status))
	case a.Status == removed && e.dag:
		answer.Why = "removed, but DAGMan is still removing its nodes or running its FINAL node"
		answer.Finishing = true
	case a.Status == removed || a.Status == completed:
		answer.Verdict = job.Ended
		if a.Status == removed && atWork && e.firstLives && a.Entered > 0 {
			answer.ShutdownBy = answer.EndedAt.Add(vacateTime() + killingTimeout)
		}
	case atWork:
	case a.Status == idle || a.Status == held || e.began > 0 && a.Started > e.began:
		answer.Earlier = func(*job.Process) bool { return true }
	}
	return answer
}

// judgeNameless is for a job whose id has gone with its scratch folder. The startd removes that folder
// after a job, and also when it restarts. recent lists the jobs that have lately run on this machine.
func (e execution) judgeNameless(recent func() ([]ad, error)) job.Answer {
	ended := func(why string) job.Answer { return job.Answer{Verdict: job.Ended, Absent: true, Why: why} }
	switch {
	case e.by == job.ByCgroup && e.adrift:
		return ended("its slot's cgroup has no process of a starter")
	case e.by != "" && e.by != job.ByCgroup && e.root: // Only root sees every starter's children.
		return ended("no running job has its tracking group or account")
	case e.starter == 0:
		return job.Failure(errors.New("neither its ad nor its starter can be found"))
	case e.starterLives && e.abandoned():
		return e.judgeAbandoned(recent)
	case e.starterLives:
		return job.Answer{Verdict: job.Wanted, Why: "HTCondor still has it in hand"}
	case e.inAnothersJob:
		return job.Failure(errors.New("it is in another scheduler's job, so its starter may be on another machine"))
	case e.scratch == "":
		return ended("its starter is dead")
	case e.scratchGone:
		return ended("its starter is dead and its scratch folder gone")
	}
	return job.Failure(errors.New("its starter is dead, but its scratch folder may remain, and its ad cannot be read"))
}

func (e execution) judgeAbandoned(recent func() ([]ad, error)) job.Answer {
	const text = "HTCondor has lost track of it: its starter has no startd, and its scratch folder is gone; "
	ads, err := recent()
	if err != nil {
		return job.Failure(fmt.Errorf(text+"%w", err))
	}
	a, identified := e.identify(ads)
	if !identified {
		return job.Failure(errors.New(text + "no one job in the queues or the history had its slot at that time"))
	}
	answer := e.judgeListed(a, nil) // An abandoned job is given no time.
	answer.Why = fmt.Sprintf("job %s, which had its slot, is %s", a.id(), answer.Why)
	return answer
}

// identify returns the one job that began in this slot as its starter did.
func (e execution) identify(ads []ad) (found ad, identified bool) {
	const startup = 5 * time.Second
	var matches []string
	isThisSlot := func(slot string) bool {
		name, _, _ := strings.Cut(slot, "@")
		return e.slotName != "" && name == e.slotName && sameHost(hostOf(slot), e.host)
	}
	for _, a := range ads {
		apart := e.starterBegan.Sub(time.Unix(int64(a.Started), 0)).Abs()
		switch {
		case !slices.ContainsFunc(a.slots(), isThisSlot):
		case apart <= startup && !slices.Contains(matches, a.GlobalID):
			matches = append(matches, a.GlobalID)
			found = a
		case apart > startup && apart <= authority.ClockSkew && a.occupies():
			return ad{}, false // With the schedd's clock a little off, it may be this one.
		}
	}
	return found, len(matches) == 1
}

// sameHost compares names, of which either may lack its domain.
func sameHost(a, b string) bool {
	a, b = strings.ToLower(a), strings.ToLower(b)
	return a != "" && (a == b || strings.HasPrefix(a, b+".") || strings.HasPrefix(b, a+"."))
}
