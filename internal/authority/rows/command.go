package rows

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/child"
)

// command asks a program: ids on its stdin, `id status` lines on its stdout.
type command struct {
	runner *child.Runner
	line   string
}

func (c command) statuses(ctx context.Context, ids []string) (map[string][]string, error) {
	// A line could not say where an id with spaces ends.
	ids = slices.DeleteFunc(ids, func(id string) bool { return len(strings.Fields(id)) != 1 })
	if len(ids) == 0 {
		return nil, nil
	}
	stdin := strings.NewReader(strings.Join(ids, "\n") + "\n")
	result, err := c.runner.Run(ctx, child.Command{Args: []string{"/bin/sh", "-c", c.line}, Stdin: stdin})
	err = cmp.Or(err, result.Err("the status command"))
	if err != nil {
		return nil, err
	}
	statuses := map[string][]string{}
	for line := range strings.Lines(string(result.Stdout)) {
		if words := strings.Fields(line); len(words) > 0 {
			statuses[words[0]] = append(statuses[words[0]], strings.Join(words[1:], " "))
		}
	}
	return statuses, nil
}
