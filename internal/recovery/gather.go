package recovery

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// Jobs is the jobs of a machine.
type Jobs interface {
	Look(context.Context) (job.Overview, error)
	// Stop stops these jobs of the last look. givenUp are the names of those that the user has sacrificed.
	Stop(ctx context.Context, ids, givenUp []string) job.Receipt
}

// Subject is which GPU to get back, on which machine, and at whose cost.
type Subject struct {
	Host      *host.Host
	Runner    *child.Runner
	Jobs      Jobs
	GPU       string
	Sacrifice []string

	overview job.Overview
	// device is the GPU as it was first seen, for when its driver can no longer name it.
	device *job.Device
}

// Machine returns what a recovery of the subject works on.
func (s *Subject) Machine(ctx context.Context, steering job.Steering) Machine {
	return Machine{
		Runner: s.Runner, Root: s.Host.UID == 0, Journal: s.journal, Cured: s.cured,
		Look:     func() (State, error) { return s.look(ctx) },
		Stop:     func(ids []string) job.Receipt { return s.Jobs.Stop(ctx, ids, s.Sacrifice) },
		Progress: func(line string) { steering.Report(job.Progress{Warning: line}) },
	}
}

func (s *Subject) journal(line string) error {
	// Strings always encode.
	entry, _ := json.Marshal(map[string]string{"time": time.Now().Format(time.RFC3339), "step": line})
	return s.Host.Store.Append(filepath.Join(s.Host.Store.Dir(), "recover.jsonl"), append(entry, '\n'), true)
}

// cured keeps the faults that have been logged so far from calling for the same rung again.
func (s *Subject) cured(rung job.Rung) {
	target := &job.Occupancy{Device: *s.device}
	for _, o := range s.overview.Devices {
		reached := resetWith(&o, target) || rung == job.RungReload && o.Vendor == target.Vendor
		if reached && o.Bus != "" && o.Problem == "" {
			_ = s.Host.Log.NoteReset(o.Bus) // A container has no such log to write to.
		}
	}
}

func (s *Subject) look(ctx context.Context) (state State, err error) {
	s.overview, err = s.Jobs.Look(ctx)
	if err != nil {
		return state, err
	}
	o, err := s.find()
	if err != nil {
		return state, err
	}
	if o.Unasked {
		return state, fmt.Errorf("nothing can be planned for GPU %d: %s", o.Index, o.Problem)
	}
	state = State{Device: *s.device, Problem: judge.Occupied(*o), Advice: s.caveats(o), Modules: loadedModules()}
	word := diagnose.DriverOf(ctx, s.Host, s.overview).Recovery[o.UUID]
	if diagnose.NeedsReset(word) {
		state.Problem = cmp.Or(state.Problem, "the driver says that it needs recovery: "+word)
	}
	if word != "None" {
		log, _ := s.Host.Log.Read() // One that is hidden shows no fault.
		state.Fault = diagnose.LoggedFault(log, o.Bus)
	}
	state.Installed = func(program string) bool {
		_, err := s.Runner.LookPath(program)
		return err == nil
	}
	for _, j := range s.overview.Jobs {
		if !j.Empty() {
			state.Occupants = append(state.Occupants, s.occupant(j, o))
		}
	}
	return state, nil
}

func loadedModules() (names []string) {
	modules, _ := os.ReadFile("/proc/modules") // A kernel without modules does not have it.
	for line := range strings.Lines(string(modules)) {
		names = append(names, strings.Fields(line)[0])
	}
	return names
}

// caveats are what no rung can know or cure.
func (s *Subject) caveats(o *job.Occupancy) (advice []string) {
	var ghosts []job.Client
	for _, other := range s.overview.Devices {
		if resetWith(&other, o) {
			ghosts = append(ghosts, other.Ghosts()...)
		}
	}
	for _, ghost := range ghosts {
		advice = append(advice, fmt.Sprintf("the driver lists pid %d, which cannot be seen from here: "+
			"if it is another container's job, and not a dead one, a reset will hit it", ghost.PID))
	}
	var holders []int
	for _, h := range o.Holders {
		holders = append(holders, h.PID)
	}
	for _, d := range diagnose.Doomed(s.Host, holders) {
		if d.StuckIn != nil && *d.StuckIn != job.CulpritGPU {
			advice = append(advice, fmt.Sprintf("pid %d is stuck in %s and not in the driver, "+
				"so no reset or reload will free it; see: quench why %[1]d", d.PID, *d.StuckIn))
		}
	}
	return advice
}

// checkSacrifice refuses a name that is no job's, or that several users' runs have.
func (s *Subject) checkSacrifice(name string) error {
	var meant []string
	for _, j := range s.overview.Jobs {
		if j.Called(name) {
			meant = append(meant, fmt.Sprintf("%s (of %s)", j.ID, j.User))
		}
	}
	switch len(meant) {
	case 0:
		return job.NotFoundError{Name: name, Hint: "--sacrifice takes a job as `quench ls` lists it"}
	case 1:
		return nil
	}
	return job.Usage(fmt.Errorf("--sacrifice %s could be %s; give the id", name, strings.Join(meant, " or ")))
}

// find returns the GPU in the latest look.
func (s *Subject) find() (*job.Occupancy, error) {
	if s.device == nil {
		return s.findFirst()
	}
	// Indexes shift when a GPU drops out.
	for i, o := range s.overview.Devices {
		same := slices.Equal(o.Nodes, s.device.Nodes)
		if o.UUID != "" && s.device.UUID != "" {
			same = o.UUID == s.device.UUID
		}
		if same && o.Vendor == s.device.Vendor {
			return &s.overview.Devices[i], nil
		}
	}
	lost := &job.Occupancy{Device: *s.device}
	lost.Problem = "the driver no longer lists it"
	lost.Clients = nil
	return lost, nil
}

func (s *Subject) findFirst() (*job.Occupancy, error) {
	o, err := s.overview.Device(s.GPU)
	if err != nil {
		return nil, err
	}
	s.device = &o.Device
	for _, name := range s.Sacrifice {
		if err := s.checkSacrifice(name); err != nil {
			return nil, err
		}
	}
	return o, nil
}

// resetWith reports whether a reset of the target resets o. An AMD reset hits the whole XGMI hive.
func resetWith(o, target *job.Occupancy) bool {
	return o.Index == target.Index || o.Hive != "" && o.Hive == target.Hive
}

// hits returns, for each rung, the processes of a job that it would hit.
func (s *Subject) hits(j job.Job, target *job.Occupancy) map[job.Rung][]int {
	hit := map[job.Rung][]int{}
	for _, m := range j.Members {
		if attribute.Monitor(m.Process) { // It has no work to lose, and hangs whenever the driver does.
			continue
		}
		hit[job.RungReboot] = append(hit[job.RungReboot], m.PID)
		for _, o := range s.overview.Devices {
			holds := slices.ContainsFunc(o.Holders, func(h job.Holder) bool { return h.ID == m.ID })
			if !holds || o.Vendor != target.Vendor {
				continue
			}
			hit[job.RungReload] = append(hit[job.RungReload], m.PID)
			if resetWith(&o, target) {
				hit[job.RungReset] = append(hit[job.RungReset], m.PID)
			}
			if o.Index == target.Index {
				hit[job.RungStop] = append(hit[job.RungStop], m.PID)
			}
		}
	}
	hit[job.RungSysRq] = hit[job.RungReboot]
	return hit
}

func (s *Subject) occupant(j job.Job, target *job.Occupancy) Occupant {
	hit := s.hits(j, target)
	o := Occupant{
		ID: j.ID, Verdict: j.Verdict, Reach: job.RungReboot, Doomed: map[job.Rung]bool{},
		Sacrificed: slices.ContainsFunc(s.Sacrifice, j.Called),
	}
	hasAFuture := func(pid int) bool {
		if i, ok := s.Host.Processes.Inspect(pid); ok {
			return !i.Doomed()
		}
		_, liveness := s.Host.Processes.Identify(pid)
		return liveness != job.Dead
	}
	for _, rung := range slices.Backward(job.Rungs()) {
		if len(hit[rung]) > 0 {
			o.Reach = rung
		}
		o.Doomed[rung] = len(hit[rung]) > 0 && !slices.ContainsFunc(hit[rung], hasAFuture)
	}
	return o
}
