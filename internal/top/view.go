package top

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

// Styles are SGR parameters. Nothing is said by style alone.
const (
	plain   = ""
	bold    = "1"
	faint   = "2"
	reverse = "7"
	red     = "1;31"
	green   = "32"

	barWidth   = 20
	minIDWidth = 10
)

const help = `j, k, arrows  move
space         mark the job, and move down
c             show the plan to cancel the marked jobs, or else this one
f             show the plan to free the GPUs of my leftovers and orphans
y             carry out the plan that is shown
w             ask why this job will not die
/             filter by id, name, user or command
esc           clear the filter and the marks
q             quit

An orphan is a worker whose launcher is dead, or keeps a dead PID's memory.
IDLE is for how long a job has been seen to use neither the CPU nor its GPU.`

type line struct{ style, text string }

// View implements tea.Model.
func (m *model) View() tea.View {
	body := m.list()
	keys := "space mark  c cancel  f free  w why  / filter  ? help  q quit"
	switch {
	case m.page != nil && m.page.plan != nil:
		body = m.pageLines()
		keys = "y stop them  j/k scroll  any other key: back"
	case m.page != nil:
		body = m.pageLines()
		keys = "j/k scroll  any other key: back"
	case m.filtering:
		keys = "filter: " + report.Escape(m.filter) + "   (enter keeps it, esc clears it)"
	}
	room := max(m.height-2, 0)
	body = append(body, make([]line, room)...)[:room]
	var screen []string
	for _, l := range append(body, line{red, report.Escape(m.status)}, line{faint, keys}) {
		text := ansi.Truncate(l.text, m.width, "…")
		if m.colour && l.style != plain && text != "" {
			text = "\x1b[" + l.style + "m" + text + "\x1b[m"
		}
		screen = append(screen, text)
	}
	view := tea.NewView(strings.Join(screen, "\n"))
	view.AltScreen = true
	return view
}

func (m *model) pageLines() []line {
	var wrapped []line
	for _, text := range m.page.lines {
		for part := range strings.SplitSeq(ansi.Wrap(text, max(m.width, 1), ""), "\n") {
			wrapped = append(wrapped, line{plain, part})
		}
	}
	return append([]line{{bold, report.Escape(m.page.title)}}, wrapped[min(m.scroll, len(wrapped)-1):]...)
}

func (m *model) list() []line {
	jobs := m.jobs()
	lines := slices.Concat([]line{{bold, m.title(jobs)}}, m.bars(), []line{{}})
	switch {
	case len(jobs) == 0 && m.filter != "":
		return append(lines, line{plain, "no job matches the filter; esc clears it"})
	case len(jobs) == 0:
		return append(lines, line{plain, "no jobs"})
	}
	at := m.cursor(jobs)
	idWidth := minIDWidth
	for _, j := range jobs {
		idWidth = max(idWidth, min(len(report.Row(j).Handle()), m.width*3/10))
	}
	heading := columns(idWidth, "JOB", "USER", "VERDICT", "GPU", "MEMORY", "CPU", "IDLE", "AGE", "COMMAND")
	lines = append(lines, line{faint, "  " + heading})
	var rows []line
	cursorRow := 0
	for i, j := range jobs {
		if i == 0 || m.group(j) != m.group(jobs[i-1]) {
			rows = append(rows, line{bold, m.group(j)})
		}
		rows = append(rows, m.row(j, i == at, idWidth))
		if i == at {
			cursorRow = len(rows) - 1
		}
	}
	// The list takes up to three fifths of the room, and the process tree gets the rest.
	shown := min(len(rows), max((m.height-2-len(lines))*3/5, 1))
	first := min(max(cursorRow-shown/2, 0), len(rows)-shown)
	lines = append(lines, rows[first:first+shown]...)
	lines = append(lines, line{}, line{bold, report.Escape(jobs[at].ID + ": " + jobs[at].Why)})
	for _, p := range report.Detail(jobs[at]).Tree(m.width)[1:] {
		evidence := "[" + strings.ReplaceAll(p[2], " ", "") + "]"
		lines = append(lines, line{plain, fmt.Sprintf("%7s %s %-28s %s", p[0], p[1], evidence, p[4])})
	}
	return lines
}

func (m *model) title(jobs []job.Job) string {
	title := fmt.Sprintf("quench top on %s: %d job(s)", m.engine.Host.Place.Host, len(jobs))
	if m.filter != "" {
		title += fmt.Sprintf(" matching %q", m.filter)
	}
	if marked := m.markedAmong(jobs); len(marked) > 0 {
		title += fmt.Sprintf(", %d marked", len(marked))
	}
	return report.Escape(title)
}

func (m *model) bars() (lines []line) {
	most := max(m.height/3, 1)
	for i, g := range report.GPUs("", m.engine.Host.UID, m.full.Devices, nil).GPUs {
		if i == most-1 && len(m.full.Devices) > most {
			return append(lines, line{faint, fmt.Sprintf("and %d more GPUs; see quench gpu", len(m.full.Devices)-i)})
		}
		bar := strings.Repeat("?", barWidth)
		if g.Used != nil && g.Total != nil && *g.Total > 0 {
			full := int(min((*g.Used*barWidth+*g.Total/2) / *g.Total, barWidth))
			bar = strings.Repeat("█", full) + strings.Repeat("░", barWidth-full)
		}
		style := green
		provenLeftover := func(h report.HolderRow) bool { return h.Leftover && h.Proven || h.Orphan }
		if g.Problem != "" || slices.ContainsFunc(g.Holders, provenLeftover) {
			style = red
		}
		label := report.Escape(cmp.Or(g.Problem, g.Name))
		if g.Utilisation != nil {
			label = fmt.Sprintf("%3d%% busy  %s", *g.Utilisation, label)
		}
		lines = append(lines, line{style, fmt.Sprintf("GPU %-2d %s %-21s %s", g.Index, bar, g.Memory(), label)})
	}
	return lines
}

func (m *model) row(j job.Job, selected bool, idWidth int) line {
	r := report.Row(j)
	cursor, mark := " ", " "
	style := plain
	if r.Leftover || r.Orphan {
		style = red
	}
	if selected {
		cursor = ">"
		style = reverse
	}
	if m.marked[markOf(j)] {
		mark = "*"
	}
	devices, memory := report.Uses(r.GPUs)
	id := tail(report.Escape(r.Handle()), idWidth)
	cpu, idle := r.Words()
	text := columns(idWidth, id, report.Cut(r.User, 8), r.State(), report.Cut(devices, 3), memory, cpu, idle,
		report.Age(time.Since(r.Started)), r.Titled(max(m.width-idWidth-fixedWidth, minIDWidth)))
	return line{style, cursor + mark + text}
}

// fixedWidth is that of a row without its id and its command.
const fixedWidth = 54

func columns(idWidth int, id, user, verdict, devices, memory, cpu, idle, age, command string) string {
	const format = "%-*s %-8s %-9s %-3s %8s %4s %6s %6s %s"
	return fmt.Sprintf(format, idWidth, id, user, verdict, devices, memory, cpu, idle, age, command)
}

// tail shortens an id from the left, since its end is what tells jobs apart.
func tail(id string, width int) string {
	if runes := []rune(id); len(runes) > width {
		return "…" + string(runes[len(runes)-width+1:])
	}
	return id
}
