// Package top is the live view of GPUs and jobs.
package top

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"

	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/report"
)

const refreshEvery = 1500 * time.Millisecond

// Run shows the view until the user quits.
func Run(ctx context.Context, e *engine.Engine, user string, colour bool) error {
	program := tea.NewProgram(&model{
		ctx: ctx, engine: e, user: user, colour: colour, marked: map[string]bool{}, status: "asking the GPU drivers...",
	})
	e.Host.OnWarning = func(err error) { go program.Send(warning{err}) }
	_, err := program.Run()
	if errors.Is(err, tea.ErrInterrupted) {
		return nil
	}
	return err
}

// The messages. All work that can wait runs outside Update, and ends in one of these.
type (
	// The jobs are refreshed apart from the devices, so that a hung driver
	// freezes only its own figures.
	refreshed struct {
		job.Overview
		devices bool
		err     error
	}
	warning struct{ error }
	// page is text that covers the list. With a plan, it asks whether to carry that out.
	page struct {
		title string
		lines []string
		plan  *plan.Plan
	}
)

type model struct {
	ctx           context.Context
	engine        *engine.Engine
	user          string
	colour        bool
	width, height int

	quick, full job.Overview
	status      string
	// selected is a job's id, so that the cursor stays on it when rows move.
	selected  string
	marked    map[string]bool
	filter    string
	filtering bool
	page      *page
	scroll    int
}

func (m *model) refresh(devices bool, after time.Duration) tea.Cmd {
	return tea.Tick(after, func(time.Time) tea.Msg {
		overview, err := m.engine.Overview(m.ctx, m.user, devices)
		return refreshed{overview, devices, err}
	})
}

// Init implements tea.Model.
func (m *model) Init() tea.Cmd { return tea.Batch(m.refresh(false, 0), m.refresh(true, 0)) }

// jobs returns the rows in order: by owner, with the leftovers first.
func (m *model) jobs() []job.Job {
	jobs := slices.Clone(m.quick.Jobs)
	for _, known := range m.full.Jobs {
		if i := slices.IndexFunc(jobs, func(j job.Job) bool { return j.ID == known.ID && j.UID == known.UID }); i >= 0 {
			jobs[i].GPUs = known.GPUs
			jobs[i].Activity = known.Activity
		} else if known.Owner.Kind == job.KindNobody || m.isOthers(known) {
			jobs = append(jobs, known)
		}
	}
	filter := strings.ToLower(m.filter)
	jobs = slices.DeleteFunc(jobs, func(j job.Job) bool {
		return !strings.Contains(strings.ToLower(j.ID+" "+j.Name+" "+j.User+" "+j.Command), filter)
	})
	slices.SortStableFunc(jobs, func(a, b job.Job) int { return cmp.Compare(m.group(a), m.group(b)) })
	return jobs
}

// group is a job's heading. Capitals sort first.
func (m *model) group(j job.Job) string {
	switch {
	case m.isOthers(j):
		return "without my rights: other users' jobs"
	case j.Leftover():
		return "LEFTOVERS"
	case j.Orphan:
		return "ORPHANS"
	case j.Owner.Kind == job.KindNobody:
		return "with no known owner"
	}
	return "owner: " + string(j.Owner.Kind)
}

func (m *model) isOthers(j job.Job) bool { return m.engine.Host.UID != 0 && j.UID != m.engine.Host.UID }

// markedAmong leaves out a mark that the filter hides, or whose job has gone.
func (m *model) markedAmong(jobs []job.Job) []job.Job {
	return slices.DeleteFunc(slices.Clone(jobs), func(j job.Job) bool { return !m.marked[markOf(j)] })
}

// markOf tells a job from one that later has the same PID for its id.
func markOf(j job.Job) string { return fmt.Sprint(j.ID, " ", j.Root.Start) }

func (m *model) cursor(jobs []job.Job) int {
	return max(slices.IndexFunc(jobs, func(j job.Job) bool { return j.ID == m.selected }), 0)
}

// Update implements tea.Model.
func (m *model) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	switch msg := msg.(type) {
	case tea.WindowSizeMsg:
		m.width = msg.Width
		m.height = msg.Height
	case warning:
		m.status = msg.Error()
	case page:
		m.page = &msg
		m.scroll = 0
	case refreshed:
		if msg.devices {
			m.full = msg.Overview
			m.status = ""
		} else {
			m.quick = msg.Overview
		}
		if err := cmp.Or(append(msg.Errors, msg.err)...); err != nil {
			m.status = err.Error()
		}
		return m, m.refresh(msg.devices, refreshEvery)
	case tea.KeyPressMsg:
		switch {
		case msg.String() == "ctrl+c":
			return m, tea.Quit
		case m.page != nil:
			return m, m.pageKey(msg.String())
		case m.filtering:
			m.filterKey(msg)
		default:
			return m, m.listKey(msg.String())
		}
	}
	return m, nil
}

func (m *model) filterKey(key tea.KeyPressMsg) {
	switch runes := []rune(m.filter); key.String() {
	case "enter":
		m.filtering = false
	case "esc":
		m.filtering = false
		m.filter = ""
	case "backspace":
		m.filter = string(runes[:max(len(runes)-1, 0)])
	default:
		m.filter += key.Text
	}
}

func (m *model) listKey(key string) tea.Cmd {
	jobs := m.jobs()
	switch key {
	case "q":
		return tea.Quit
	case "/":
		m.filtering = true
	case "esc":
		m.filter = ""
		clear(m.marked)
	case "?":
		m.page = &page{title: "keys", lines: strings.Split(help, "\n")}
		m.scroll = 0
	case "f":
		return m.previewFree()
	}
	if len(jobs) == 0 {
		return nil
	}
	at := m.cursor(jobs)
	id := jobs[at].ID
	switch key {
	case "up", "k":
		at--
	case "down", "j":
		at++
	case "space":
		if mark := markOf(jobs[at]); m.marked[mark] {
			delete(m.marked, mark)
		} else {
			m.marked[mark] = true
		}
		at++
	case "c":
		if marked := m.markedAmong(jobs); len(marked) > 0 {
			return m.preview(marked)
		}
		return m.preview(jobs[at : at+1])
	case "w":
		return m.work("why "+id, func(text *bytes.Buffer) (*plan.Plan, error) {
			diagnoses, err := m.engine.Why(m.ctx, id, m.user)
			report.Diagnoses{Processes: diagnoses}.Text(report.Page{Writer: text})
			return nil, err
		})
	}
	m.selected = jobs[min(max(at, 0), len(jobs)-1)].ID
	return nil
}

func (m *model) pageKey(key string) tea.Cmd {
	switch {
	case key == "up" || key == "k":
		m.scroll = max(m.scroll-1, 0)
	case key == "down" || key == "j":
		m.scroll++
	case key == "y" && m.page.plan != nil:
		clear(m.marked)
		return m.execute(strings.TrimPrefix(m.page.title, planTitle), *m.page.plan)
	default:
		m.page = nil
	}
	return nil
}

const planTitle = "plan: "

func (m *model) preview(jobs []job.Job) tea.Cmd {
	title := planTitle + "cancel"
	for _, j := range jobs {
		title += " " + j.ID
	}
	return m.work(title, func(text *bytes.Buffer) (*plan.Plan, error) {
		if i := slices.IndexFunc(jobs, m.isOthers); i >= 0 {
			return nil, fmt.Errorf("%s belongs to %s", jobs[i].ID, jobs[i].User)
		}
		p, err := m.engine.SelectListed(m.ctx, jobs, m.user)
		if len(p.Steps) > 0 || err == nil {
			report.Receipt(report.Page{Writer: text}, p.Preview())
		}
		return &p, err
	})
}

func (m *model) previewFree() tea.Cmd {
	return m.work(planTitle+"free", func(text *bytes.Buffer) (*plan.Plan, error) {
		request := engine.FreeRequest{}
		if m.engine.Host.UID == 0 {
			request.User = m.user
		}
		p, devices, err := m.engine.Free(m.ctx, request, true)
		if err != nil {
			return nil, err
		}
		report.NewFreed(p.Preview(), devices).Text(report.Page{Writer: text})
		if len(p.Steps) == 0 {
			return nil, nil
		}
		return &p, nil
	})
}

func (m *model) execute(title string, p plan.Plan) tea.Cmd {
	return m.work(title, func(text *bytes.Buffer) (*plan.Plan, error) {
		report.Receipt(report.Page{Writer: text}, m.engine.Execute(m.ctx, p, job.Steering{}))
		return nil, nil
	})
}

// work shows a page that says it is working, and then one with the result. write
// may return a plan for that page to ask about.
func (m *model) work(title string, write func(*bytes.Buffer) (*plan.Plan, error)) tea.Cmd {
	m.page = &page{title: title, lines: []string{"working..."}}
	return func() tea.Msg {
		var text bytes.Buffer
		p, err := write(&text)
		if err != nil {
			text.WriteString(report.Escape(err.Error()))
			p = nil
		}
		return page{title: title, lines: strings.Split(strings.TrimRight(text.String(), "\n"), "\n"), plan: p}
	}
}
