package sge

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path"
	"slices"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// cell is one cluster. With no root, it is whichever the commands choose by themselves.
type cell struct{ root, name, port string }

func cellIn(getenv func(string) string) cell {
	c := cell{name: cmp.Or(getenv("SGE_CELL"), "default"), port: getenv("SGE_QMASTER_PORT")}
	if root := getenv("SGE_ROOT"); root != "" {
		c.root = path.Clean(root)
	}
	return c
}

func (c cell) is(other cell) bool { return c.root == other.root && c.name == other.name }

func (c cell) String() string { return path.Join(c.root, c.name) }

// cellOf returns the cell that a process names, if the caller may ask there. The commands load
// their settings from it, so another user's choice counts only if it is one of those that are trusted.
func cellOf(p *job.Process, caller int, trusted []cell) (cell, error) {
	named := cellIn(p.Env.Get)
	if named.root == "" {
		return cell{}, fmt.Errorf("%s has no SGE_ROOT, so its cell is not known", p.Describe())
	}
	if i := slices.IndexFunc(trusted, named.is); i >= 0 {
		return trusted[i], nil
	}
	if p.UID == caller || p.UID == 0 {
		return named, nil
	}
	return cell{}, fmt.Errorf("its cell, %q, is neither that of an %s here nor that of your SGE_ROOT", named, execd)
}

// cellOfJob goes by the job's oldest process, since a script may switch cells to submit elsewhere.
func (g *GridEngine) cellOfJob(subject job.Subject) (cell, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var oldest *job.Process
	for _, p := range subject.Processes {
		if _, marked := markOf(p); marked && (oldest == nil || p.Start < oldest.Start) {
			oldest = p
		}
	}
	if oldest != nil {
		return cellOf(oldest, os.Geteuid(), append(slices.Clone(g.served), cellIn(os.Getenv)))
	}
	if subject.Scope != g.node.spool || g.node.spool == "" {
		return cell{}, fmt.Errorf("none of its processes has %s, so its cell is not known", spoolVar)
	}
	return g.node.cell, nil
}

// command returns one of Grid Engine's commands, aimed at this cell.
func (c cell) command(args ...string) child.Command {
	command := child.Command{Args: args, Env: []string{"TZ=UTC", "LC_ALL=C"}}
	if c.root == "" {
		return command
	}
	command.Unset = []string{"SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT"}
	command.Env = append(command.Env, "SGE_ROOT="+c.root, "SGE_CELL="+c.name)
	if c.port != "" {
		command.Env = append(command.Env, "SGE_QMASTER_PORT="+c.port)
	}
	return command
}

func (g *GridEngine) output(ctx context.Context, c cell, args ...string) (string, error) {
	out, err := g.runner.Output(ctx, c.command(args...))
	return string(out), err
}
