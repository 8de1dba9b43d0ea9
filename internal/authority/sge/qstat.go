package sge

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/pattern"
)

// row is one line of qstat's list: a job on one of its hosts, or some tasks of an array.
type row struct {
	Job     int    `xml:"JB_job_number"`
	Owner   string `xml:"JB_owner"`
	State   string `xml:"state"`
	Started string `xml:"JAT_start_time"`
	Queue   string `xml:"queue_name"`
	Tasks   string `xml:"tasks"`
}

func (r row) has(t task) bool {
	return r.Job == t.job && (r.Tasks == "" && t.index == 1 || inRanges(r.Tasks, t.index))
}

// occupies reports whether the task has processes now. One in state t has none yet, and in d may have none left.
func (r row) occupies() bool {
	return strings.ContainsAny(r.State, "rsST") && !r.isBeingDeleted()
}

func (r row) isBeingDeleted() bool { return strings.Contains(r.State, "d") }

// started is zero for a job that waits.
func (r row) started() time.Time {
	at, _ := time.Parse("2006-01-02T15:04:05", r.Started)
	return at
}

// list returns all users' jobs. It may lack some: the filters in a sge_qstat file cannot be turned off.
func (g *GridEngine) list(ctx context.Context, c cell) ([]row, error) {
	out, err := g.output(ctx, c, "qstat", "-xml", "-u", "*", "-s", "prs", "-g", "t")
	if err != nil {
		return nil, err
	}
	return parseList(out)
}

func parseList(text string) ([]row, error) {
	var list struct {
		XMLName xml.Name `xml:"job_info"`
		Running []row    `xml:"queue_info>job_list"`
		// With -f in a sge_qstat file, the running jobs are listed by queue.
		Queues []struct {
			Name    string `xml:"name"`
			Running []row  `xml:"job_list"`
		} `xml:"queue_info>Queue-List"`
		Waiting []row `xml:"job_info>job_list"`
	}
	// One job's name in another encoding must not hide the rest.
	if err := xml.Unmarshal([]byte(strings.ToValidUTF8(text, "?")), &list); err != nil {
		return nil, fmt.Errorf("the qstat on the PATH did not answer as Grid Engine's does: %w", err)
	}
	for _, queue := range list.Queues {
		for _, r := range queue.Running {
			r.Queue = queue.Name
			list.Running = append(list.Running, r)
		}
	}
	return append(list.Running, list.Waiting...), nil
}

// details is what qstat -j says, which no filter narrows: the jobs that exist, and the tasks of each that run.
type details map[int][]int

func (g *GridEngine) details(ctx context.Context, c cell, jobs []int) (details, error) {
	var ids []string
	for _, number := range slices.Compact(slices.Sorted(slices.Values(jobs))) {
		ids = append(ids, strconv.Itoa(number))
	}
	result, err := g.runner.Run(ctx, c.command("qstat", "-j", strings.Join(ids, ",")))
	if err != nil {
		return nil, err
	}
	if strings.Contains(string(result.Stderr)+string(result.Stdout), noSuchJobs) && result.Code == 1 {
		return details{}, nil
	}
	if err := result.Err("qstat"); err != nil {
		return nil, err
	}
	return parseDetails(string(result.Stdout))
}

const noSuchJobs = "Following jobs do not exist"

var taskLabel = pattern.Lazy(`^\d+:$`)

func parseDetails(text string) (details, error) {
	d := details{}
	current := 0
	for line := range strings.Lines(text) {
		switch words := strings.Fields(line); {
		case len(words) == 2 && words[0] == "job_number:":
			current = positive(words[1])
			if d[current] == nil {
				d[current] = []int{}
			}
		// A variable of the job may have a line that begins with this word too.
		case len(words) >= 2 && words[0] == "usage" && taskLabel().MatchString(words[1]):
			d[current] = append(d[current], positive(strings.TrimSuffix(words[1], ":")))
		}
	}
	if len(d) == 0 {
		return nil, errors.New("qstat -j said nothing about it")
	}
	return d, nil
}
