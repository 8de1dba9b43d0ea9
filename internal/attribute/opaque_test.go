package attribute

import (
	"errors"
	"slices"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestTheDriverSpeaksForASparedProcessThatHidesItsFiles(t *testing.T) {
	spared := func(pid int, comm string) job.Exempt {
		return job.Exempt{Process: &job.Process{ID: job.ID{PID: pid, Start: 5}, Comm: comm, Opaque: true}, Why: job.Shared}
	}
	trainer, editor, agent := spared(10, "python"), spared(11, "vim"), spared(12, "ssh-agent")
	client := job.Client{PID: trainer.PID, Holder: trainer.ID, Bytes: new(int64(1 << 30)), Compute: true}
	reading := job.Reading{Devices: []job.Device{{Clients: []job.Client{client}}}}
	if !MayHideGPU(trainer) || MayHideGPU(agent) {
		t.Error("the driver is to be asked about the trainer, and not about the agent")
	}
	_, trainerHolds := ListedHolder(trainer, reading)
	_, editorHolds := ListedHolder(editor, reading)
	if !trainerHolds || editorHolds {
		t.Errorf("the trainer holds: %v, the editor: %v", trainerHolds, editorHolds)
	}
	gap, mayHold := ListedHolder(editor, job.Reading{Errors: []error{errors.New("no answer")}})
	if !mayHold || gap.Kind != job.NotAsked {
		t.Errorf("a failed reading gives %v", gap)
	}
}

func TestAnOrphanThatHidesItsVariablesMayHaveLeftAWindow(t *testing.T) {
	for daemon, spared := range map[string]bool{"tmux: server": true, "gpg-agent": false} {
		server, orphan := process(10, 1, ""), process(11, 2, "")
		server.Comm, server.Tag = daemon, ours.Tag()
		orphan.EnvRefused, orphan.Tag = true, ours.Tag()
		snapshot := job.NewSnapshot([]*job.Process{server, orphan})
		got := Members(snapshot, RunRule{Tag: ours.Tag()}, Context{Users: job.Users{All: true}})
		if (len(got.Members) == 0) != spared || job.Unproven.In(got.Gaps) != spared {
			t.Errorf("beside %s: got members %v and gaps %v", daemon, pids(got), got.Gaps)
		}
	}
}

func TestAServiceKeepsTheHolderThatIsOfAnotherAttempt(t *testing.T) {
	service, earlier, later := process(10, 1, ""), process(11, 10, ""), process(12, 10, "")
	found := map[int]job.Recognition{}
	for _, p := range []*job.Process{service, earlier, later} {
		found[p.PID] = job.Recognition{Evidence: []job.Evidence{job.ByMarker}}
	}
	earlier.Holds = []job.Hold{{Node: "/dev/nvidia0"}}
	later.Holds = earlier.Holds
	earlier.PPID, later.PPID = service.PID, service.PID
	rule := OwnerRule{Only: func(p *job.Process) bool { return p != later }}.Given(found)
	c := Context{
		Users: job.Users{All: true}, Services: map[job.ID]job.Service{service.ID: job.ServesOutsiders},
		Known: map[job.ID]job.Member{later.ID: {Process: later}},
	}
	got := Members(job.NewSnapshot([]*job.Process{service, earlier, later}), rule, c)
	if !slices.Equal(pids(got), []int{earlier.PID}) {
		t.Errorf("got the members %v", pids(got))
	}
}
