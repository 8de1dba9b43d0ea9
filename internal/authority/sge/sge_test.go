package sge

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/skips"
)

const (
	spool = "/spool/n1"
	group = 65400
	user  = 1000
)

// process returns one with the group, whose start time is its PID. folder is "" if it has cleared its environment.
func process(pid, parent int, folder string) *job.Process {
	p := &job.Process{ID: job.ID{PID: pid, Start: uint64(pid)}, PPID: parent, SID: pid, UID: user, Groups: []int{9, 9, 9, 9, group}}
	if folder != "" {
		p.Env = job.Environ(spoolVar + "=" + spool + "/active_jobs/" + folder + "\x00SGE_STDOUT_PATH=/out" + folder)
	}
	return p
}

func with(p *job.Process, change func(*job.Process)) *job.Process {
	change(p)
	return p
}

func shepherdAt(pid int) *job.Process {
	return &job.Process{ID: job.ID{PID: pid, Start: uint64(pid)}, Comm: shepherd}
}

func TestAGroupNamesAJobOnlyIfNoOtherCanHaveGivenIt(t *testing.T) {
	type list = []*job.Process
	survivor := process(10, 1, "1.1")
	next := active{task: task{2, 1}, gid: group, uid: user, shepherd: shepherdAt(20)}
	parallel := active{task: task{3, 1}, gid: group + 1, uid: user, parallel: true, shepherd: shepherdAt(5)}
	orphan := func(change func(*job.Process)) *job.Process { return with(process(30, 1, ""), change) }
	plain := process(30, 1, "")
	over := active{task: task{2, 1}, gid: group, uid: user, shepherd: shepherdAt(20), script: 21}
	noGroup := func(p *job.Process) { p.Groups = nil }
	for name, c := range map[string]struct {
		// The last process is the one in question.
		processes list
		active    []active
		want      string
	}{
		"a sibling has the variables":      {list{survivor, plain}, nil, "1"},
		"alone":                            {list{plain}, nil, "group-65400"},
		"alone, with its output":           {list{orphan(func(p *job.Process) { p.Stdout = "/j/a.out.o7.2 (deleted)" })}, nil, "7.2"},
		"a live job writes to that file":   {list{orphan(func(p *job.Process) { p.Stdout = "/j/a.o7" })}, []active{next}, "group-65400"},
		"reused by a job that is not seen": {list{survivor, plain}, []active{next}, "group-65400"},
		"reused":                           {list{survivor, process(21, 20, "2.1"), plain}, []active{next}, "group-65400"},
		"reused, but it is older":          {list{survivor, process(21, 20, "2.1"), process(11, 1, "")}, []active{next}, "1"},
		"beneath the next shepherd":        {list{survivor, process(21, 20, "")}, []active{next}, "2"},
		"with the ended job's variables":   {list{survivor, process(21, 20, "2.1"), process(22, 21, "1.1")}, []active{next}, "2"},
		"older than its witness":           {list{survivor, process(9, 1, "")}, nil, "group-65400"},
		"older, with the job's output":     {list{survivor, with(process(9, 1, ""), func(p *job.Process) { p.Stdout = "/out1.1" })}, nil, "1"},
		"two ended jobs":                   {list{survivor, process(12, 1, "2.1"), plain}, nil, "group-65400"},
		"a parallel job's finished part":   {list{survivor, plain}, []active{parallel}, "group-65400"},
		"live, beside a parallel job":      {list{process(21, 20, "2.1"), plain}, []active{next, parallel}, "2"},
		"another user's":                   {list{survivor, orphan(func(p *job.Process) { p.UID++ })}, nil, "group-65400"},
		"its primary group":                {list{survivor, orphan(func(p *job.Process) { p.Groups[0] = group })}, nil, ""},
		"in a container":                   {list{survivor, orphan(func(p *job.Process) { p.Container.Engine = job.Docker })}, nil, ""},
		"the epilog's child":               {list{with(process(22, 20, "2.1"), noGroup), process(23, 22, "2.1")}, []active{over}, ""},
		"a terminate_method":               {list{process(22, 20, "2.1")}, []active{over}, ""},
		"the prolog":                       {list{with(process(21, 20, "2.1"), noGroup)}, []active{next}, ""},
		"the script, without a group":      {list{with(process(21, 20, "2.1"), noGroup)}, []active{over}, "2"},
		"a part of a parallel job":         {list{process(30, 1, "4.2/1.n1")}, nil, "4.2"},
	} {
		last := c.processes[len(c.processes)-1]
		s := sight{snapshot: job.NewSnapshot(c.processes), spool: spool, groups: map[int]int{}, active: c.active, complete: true}
		for _, p := range c.processes {
			s.groups[p.PID] = extraGroup(p, parseGIDs("7, 65400-65500"))
		}
		if got := s.marks()[last.PID]; got.Owner.ID != c.want || got.Nameless != strings.HasPrefix(c.want, namelessPrefix) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
	unread := sight{snapshot: job.NewSnapshot(list{survivor, plain}), groups: map[int]int{10: group, 30: group}}
	if got := unread.marks()[30]; !got.Nameless {
		t.Errorf("without the spool: got %+v", got)
	}
}

func TestARealGridEngineIsUnderstood(t *testing.T) {
	env := strings.ReplaceAll(string(skips.Capture(t, "schedulers/gridengine-job-env.txt")), "\n", "\x00")
	if m, ok := markOf(&job.Process{Env: job.Environ(env)}); !ok || m.Owner.ID != "1" || m.Scope != "/var/spool/gridengine/execd/node0" {
		t.Errorf("got %+v", m)
	}
	capture := string(skips.Capture(t, "schedulers/gridengine-qstat.txt"))
	said := func(command string) string {
		_, text, _ := strings.Cut(capture, "$ "+command+"\n")
		text, _, _ = strings.Cut(text, "\nexit ")
		return text
	}
	rows, err := parseList(said("qstat -u * -xml"))
	if got := fmt.Sprint(rows); err != nil || got != "[{2 andy r 2026-12-25T10:35:11 all.q@node0.test }]" {
		t.Errorf("got %s, %v", got, err)
	}
	if d, err := parseDetails(said("qstat -j 1,2")); err != nil || fmt.Sprint(d) != "map[2:[]]" {
		t.Errorf("got %v, %v", d, err)
	}
	for _, text := range []string{"", said("qstat -j 1 -xml"), said("qstat -u * -xml")[:400], "usage: qstat [-f]"} {
		if _, err := parseList(text); err == nil {
			t.Errorf("%q passed for a whole list", text)
		}
	}
}

func atSecond(id job.ID) time.Time { return time.Unix(int64(id.Start), 0) }

func TestVerdicts(t *testing.T) {
	s := status{details: details{7: {2}, 8: {1}}}
	for i, state := range []string{"r", "dr", "Rq", "qw", "Eqw", "z"} {
		s.rows = append(s.rows, row{Job: i + 1, State: state})
	}
	s.rows = append(s.rows, row{Job: 7, State: "S", Tasks: "2"}, row{Job: 7, State: "Rq", Tasks: "3,5-9:2"})
	for id, want := range map[string]job.Verdict{
		"1": job.Wanted, "2": job.Wanted, "3": job.Ended, "4": job.Wanted, "5": job.Ended, "6": job.Unknown,
		"7.1": job.Ended, "7.2": job.Wanted, "7.7": job.Ended, "8": job.Unknown, "9": job.Ended,
	} {
		one, _, _ := parseID(id)
		if got := s.judge(one, active{}, nil, atSecond); got.Verdict != want || got.Absent != (id == "7.1" || id == "9") {
			t.Errorf("%s: got %+v", id, got)
		}
	}
	if got := s.judge(task{3, 1}, active{shepherd: shepherdAt(5)}, nil, atSecond); got.Verdict != job.Wanted {
		t.Errorf("a requeued job that is still shutting down: got %+v", got)
	}
}

func TestARerunLosesOnlyItsEarlierAttempt(t *testing.T) {
	rerun := row{State: "Rr", Started: "1970-01-01T00:16:40"} // second 1000
	here := active{gid: group + 1, shepherd: shepherdAt(500)}
	first := func(p *job.Process) { p.Env += "\x00RESTARTED=0" }
	for name, c := range map[string]struct {
		p    *job.Process
		here active
		want bool
	}{
		"before the shepherd":            {process(499, 1, "1.1"), here, true},
		"after it, by a slow clock":      {process(501, 1, "1.1"), here, false},
		"a survivor's later child":       {with(process(2000, 1, "1.1"), first), here, true},
		"a script has set the variable":  {with(process(2000, 1, "1.1"), first), active{gid: group, shepherd: here.shepherd}, false},
		"rerun elsewhere":                {with(process(999, 1, "1.1"), first), active{}, true},
		"rerun elsewhere, within a skew": {process(999, 1, "1.1"), active{}, false},
	} {
		if got := runningAnswer(rerun, c.here, []*job.Process{c.p}, atSecond); (got.Earlier != nil) != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestAnIDStandsForItsTasksAndTheirNodes(t *testing.T) {
	s := status{details: details{7: {1, 2}, 8: {1}}, rows: []row{
		{Job: 7, Tasks: "1", Queue: "q@a"}, {Job: 7, Tasks: "1", Queue: "q@b"},
		{Job: 7, Tasks: "2", Queue: "q@c", State: "r"}, {Job: 7, Tasks: "3-9:1"},
	}}
	for id, want := range map[string]string{"7": "[7.1 7.2] [a b c] true", "7.2": "[7.2] [c] true", "7.4": "[] [] false"} {
		r, _ := parseRequest(id)
		if got, err := s.resolve(r, job.Resolution{}); err != nil || fmt.Sprint(got.IDs, got.Nodes, got.Occupied) != want {
			t.Errorf("%s: got %v, %v", id, got, err)
		}
	}
	for id, want := range map[string]error{"8": errFiltered, "9": job.ErrNoSuchJob} {
		r, _ := parseRequest(id)
		if _, err := s.resolve(r, job.Resolution{}); !errors.Is(err, want) {
			t.Errorf("%s: got %v", id, err)
		}
	}
}

func TestRootDoesNotAskWhereAUserHasPointed(t *testing.T) {
	p := &job.Process{UID: user, Env: "SGE_ROOT=/sge/\x00SGE_QMASTER_PORT=1"}
	if _, err := cellOf(p, 0, []cell{{root: "/sge", name: "other"}}); err == nil {
		t.Error("a cell that only a user names was accepted")
	}
	if got, _ := cellOf(p, 0, []cell{{root: "/sge", name: "default", port: "2"}}); got.port != "2" {
		t.Errorf("got the port %q", got.port)
	}
	if got, _ := cellOf(p, user, nil); got != (cell{"/sge", "default", "1"}) {
		t.Errorf("the user's own: got %#v", got)
	}
}

func TestAGroupAloneEndsOnlyWhatNoLiveJobCanOwn(t *testing.T) {
	orphan := process(30, 1, "")
	for name, c := range map[string]struct {
		active   []active
		beside   []*job.Process
		complete bool
		want     bool
	}{
		"nothing runs":             {complete: true, want: true},
		"the spool is unreadable":  {},
		"a job has another group":  {active: []active{{gid: group + 1}}, complete: true, want: true},
		"a later job has it":       {active: []active{{gid: group, shepherd: shepherdAt(40)}}, complete: true, want: true},
		"an earlier job has it":    {active: []active{{gid: group, shepherd: shepherdAt(20)}}, complete: true},
		"a parallel job may":       {active: []active{{gid: group + 1, parallel: true, uid: user}}, complete: true},
		"a shepherd is not listed": {beside: []*job.Process{shepherdAt(20)}, complete: true},
	} {
		s := sight{snapshot: job.NewSnapshot(append(c.beside, orphan)), active: c.active, complete: c.complete}
		if got := s.outlivesItsJob(orphan, group); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestAnAttemptIsKnownByItsGroup(t *testing.T) {
	g := &GridEngine{node: node{gids: []int{65400, 65401}}, named: map[int]bool{65400: false, 65401: true}}
	for gid, want := range map[int]bool{65400: true, 65401: false, 100: false} {
		number, known := g.Attempt(&job.Process{Groups: []int{7, 7, 7, 7, gid}})
		if known != want || known && number != gid {
			t.Errorf("group %d: got %d, %v", gid, number, known)
		}
	}
}

func TestTheFirstTaskOfAnArrayDoesNotGoByTheArraysID(t *testing.T) {
	for variables, want := range map[job.Environ]string{
		"SGE_TASK_FIRST=1": "2.1",
		"SGE_TASK_ID=1":    "2.1",
		"SGE_TASK_ID=1\x00SGE_TASK_FIRST=undefined": "2",
	} {
		p := process(9, 1, "2.1")
		p.Env = variables + "\x00" + p.Env
		if got, _ := markOf(p); got.Owner.ID != want {
			t.Errorf("%q: got %s, want %s", variables, got.Owner.ID, want)
		}
	}
}

func TestALineOfAVariableIsNoTask(t *testing.T) {
	d, err := parseDetails("job_number: 1\nenv_list: NOTE=a sweep\nusage is in README\nusage    2:  cpu=00:00:01\n")
	if err != nil || !slices.Equal(d[1], []int{2}) {
		t.Errorf("got %v, %v", d, err)
	}
}
