package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// withHint completes the error for a name that is not found, unless its owner has given a hint.
func (e *Engine) withHint(ctx context.Context, err error) error {
	if notFound, ok := errors.AsType[job.NotFoundError](err); ok && notFound.Hint == "" {
		notFound.Hint = e.suggest(ctx, notFound.Name)
		return notFound
	}
	return err
}

func (e *Engine) suggest(ctx context.Context, name string) string {
	const nearby = 2
	owned := slices.DeleteFunc(e.ownedIDs(ctx), func(id string) bool {
		own := id[strings.LastIndexAny(id, ":/")+1:]
		return own != name && !strings.HasPrefix(own, name+".")
	})
	if len(owned) > 0 {
		return didYouMean(owned)
	}
	if pid, isNumber := job.ParsePIDJob("pid:" + name); isNumber {
		if p, _ := e.Host.Read(pid); p != nil {
			return fmt.Sprintf("for the process with that number (%s), use --pid %s", p.Comm, name)
		}
	}
	lower := strings.ToLower(name[:min(len(name), job.MaxNameLength)])
	score := func(other string) int { return editDistance(lower, strings.ToLower(other)) }
	near := slices.DeleteFunc(e.supervisedNames(true), func(other string) bool {
		return !strings.Contains(strings.ToLower(other), lower) && score(other) > min(nearby, len(lower)/2)
	})
	if len(near) == 0 {
		return "`quench ls -a` lists them all"
	}
	slices.SortStableFunc(near, func(a, b string) int { return cmp.Compare(score(a), score(b)) })
	return didYouMean(near)
}

func didYouMean(names []string) string {
	const most = 3
	return "did you mean " + strings.Join(names[:min(most, len(names))], ", ") + "?"
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			substitution := diagonal
			if a[i] != b[j] {
				substitution++
			}
			diagonal = row[j+1]
			row[j+1] = min(row[j+1]+1, row[j]+1, substitution)
		}
	}
	return row[len(b)]
}
