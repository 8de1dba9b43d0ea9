package host

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// failureLife is how long an engine that has not answered is not asked again for a container's variables.
const failureLife = 10 * time.Second

// forEngines implements engines.Machine.
type forEngines struct{ *Host }

func (h forEngines) Boot() string { return h.Place.Boot }

func (h forEngines) Account(uid int) job.Account {
	account, _ := h.Accounts.Lookup(strconv.Itoa(uid)) // A number always resolves.
	return account
}

// lender lets a selection by a variable see the containers that the caller can stop through an engine.
// Their processes may be any user's, and their environments closed to the caller.
type lender struct {
	host *Host

	mu sync.Mutex
	// states holds the engine's word on each first process, whose variables never change.
	states map[job.ID]lent
}

type lent struct {
	job.ContainerState
	at time.Time
}

type scanner func(context.Context, job.Interest) (*job.Snapshot, error)

// scan adds the containers to an interest that asks for their variables.
func (l *lender) scan(ctx context.Context, want job.Interest, scan scanner) (*job.Snapshot, error) {
	if !want.ContainerEnv {
		return scan(ctx, want)
	}
	for _, engine := range []job.Kind{job.Docker, job.Podman} {
		if l.host.Engines.Usable(engine) {
			want = want.Union(l.host.Engines.Interest(engine))
		}
	}
	snapshot, err := scan(ctx, want)
	if err != nil {
		return nil, err
	}
	return l.lend(ctx, snapshot), nil
}

// lend gives the first process of each container its variables, and makes it the caller's to select.
func (l *lender) lend(ctx context.Context, snapshot *job.Snapshot) *job.Snapshot {
	var firsts, changed []*job.Process
	for _, p := range snapshot.Processes {
		switch monitor := snapshot.Get(p.Container.Monitor); {
		case !attribute.MayBeFirst(p, snapshot) || p.UID == l.host.UID && p.Env != "":
		// Another user's Podman is not asked. Its containers are that user's, whichever UID they run as.
		case monitor != nil && monitor.UID != l.host.UID:
			first := *p
			first.LentTo = &monitor.UID
			changed = append(changed, &first)
		case l.host.Engines.Usable(p.Container.Engine):
			firsts = append(firsts, p)
		}
	}
	if len(firsts)+len(changed) == 0 {
		return snapshot
	}
	states := l.ask(ctx, firsts)
	var gaps []job.Gap
	for _, p := range firsts {
		switch state := states[p.ID]; {
		case state.Err != nil && !errors.Is(state.Err, job.ErrNotMine):
			gaps = append(gaps, job.NotAsked.Gap(fmt.Sprintf("the containers' variables are not known: %v", state.Err)))
		case state.PID == p.PID:
			first := *p
			first.Env = state.Env + "\x00" + p.Env
			first.LentTo = &l.host.UID
			changed = append(changed, &first)
		}
	}
	return snapshot.With(changed, gaps)
}

func (l *lender) ask(ctx context.Context, firsts []*job.Process) map[job.ID]lent {
	l.mu.Lock()
	defer l.mu.Unlock()
	states := map[job.ID]lent{}
	var unknown []*job.Process
	var containers []job.Container
	for _, p := range firsts {
		known, asked := l.states[p.ID]
		states[p.ID] = known
		// An engine may not know a first process yet that is only just starting.
		if !asked || known.PID == 0 && (known.Err == nil || time.Since(known.at) > failureLife) {
			unknown = append(unknown, p)
			containers = append(containers, p.Container)
		}
	}
	for i, state := range l.host.Engines.Inspect(ctx, containers) {
		states[unknown[i].ID] = lent{state, time.Now()}
	}
	l.states = states
	return states
}
