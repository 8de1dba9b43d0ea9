// Package klog reads what the kernel has logged in this boot about GPUs and
// hung tasks.
package klog

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

const (
	readLimit = 2 * time.Second
	wasReset  = " has been reset, and works"
)

// Read returns the events of this boot, from dmesg, or else from the journal,
// which many users who may not run dmesg can read.
func Read(runner *child.Runner) ([]job.KernelEvent, error) {
	var errs []error
	for _, args := range [][]string{{"dmesg"}, {"journalctl", "--dmesg", "--boot", "--quiet", "--no-pager"}} {
		out, err := runner.Output(context.Background(), child.Command{Args: args, Timeout: readLimit})
		// To a user who may not read it, the journal looks empty and gives no error.
		if err == nil && (args[0] == "dmesg" || len(bytes.TrimSpace(out)) > 0) {
			return Parse(string(out)), nil
		}
		errs = append(errs, err)
	}
	return nil, fmt.Errorf("the kernel log cannot be read: %w", errs[0])
}

// NoteReset logs that the GPU at bus has been reset and works. The kernel's own log keeps that
// in order with the faults, for just this boot, and for all who can read those. Only root can write to it.
func NoteReset(bus string) error {
	log, err := os.OpenFile("/dev/kmsg", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer log.Close()
	_, err = fmt.Fprintf(log, "<5>quench: GPU %s%s\n", bus, wasReset)
	return err
}

// cure marks the events that a reset of the GPU at bus has dealt with.
func cure(events []job.KernelEvent, bus string) {
	for i, e := range events {
		if e.Hung || e.Bus == bus {
			events[i].Cured = true
		}
	}
}

// Parse reads a log with any prefix on its lines.
func Parse(log string) (events []job.KernelEvent) {
	var (
		xid = regexp.MustCompile(`NVRM: Xid \((?:PCI:)?([[:xdigit:]]+:[[:xdigit:]]+:[[:xdigit:]]+)[^)]*\): ` +
			`(\d+)(?:, pid=(\d+))?`)
		gpu = regexp.MustCompile(`(?:GPU|GPU at|amdgpu) (?:PCI:)?([[:xdigit:]]{4,8}:[[:xdigit:]]{2}:[[:xdigit:]]{2})`)
		// A task's name may have colons, so its id is what follows the last.
		hung    = regexp.MustCompile(`INFO: task .*:(\d+) blocked for more than`)
		blocked = regexp.MustCompile(`task:.* state:D .* pid: *(\d+) `)
	)
	number := func(text string) int {
		n, _ := strconv.Atoi(text) // empty where the line has none
		return n
	}
	bus := ""
	task := -1 // the index of the event whose stack is being read, if any
	for line := range strings.Lines(log) {
		line = strings.TrimSpace(line)
		switch {
		case strings.Contains(line, "quench: GPU ") && strings.HasSuffix(line, wasReset):
			if m := gpu.FindStringSubmatch(line); m != nil {
				cure(events, strings.ToLower(m[1]))
			}
		case strings.Contains(line, "NVRM") || strings.Contains(line, "amdgpu "):
			if m := gpu.FindStringSubmatch(line); m != nil {
				bus = strings.ToLower(m[1])
			}
			if m := xid.FindStringSubmatch(line); m != nil {
				event := job.KernelEvent{Xid: number(m[2]), Bus: strings.ToLower(m[1]), Task: number(m[3]), Line: line}
				events = append(events, event)
			} else if strings.Contains(line, "fallen off the bus") {
				events = append(events, job.KernelEvent{OffBus: true, Bus: bus, Line: line})
			} else if strings.Contains(line, "GPU reset") && strings.Contains(line, "amdgpu") {
				events = append(events, job.KernelEvent{AMD: true, Bus: bus, Line: line})
			}
		case strings.Contains(line, "task"):
			m := hung.FindStringSubmatch(line)
			if m == nil {
				m = blocked.FindStringSubmatch(line)
			}
			if m != nil && (task < 0 || events[task].Task != number(m[1]) || len(events[task].Frames) > 0) {
				task = len(events)
				events = append(events, job.KernelEvent{Hung: true, Task: number(m[1]), Line: line})
			}
		}
		if task < 0 {
			continue
		}
		events[task].Frames = append(events[task].Frames, job.ParseFrames(line)...)
		// The stack ends at the first line that is not a frame. Any later frame belongs to another task.
		if len(events[task].Frames) > 0 && !strings.Contains(line, "+0x") {
			task = -1
		}
	}
	return events
}
