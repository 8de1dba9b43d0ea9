package sge

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

func TestTheCommandsOfPBSAreNotTakenForGridEngines(t *testing.T) {
	for name, qstat := range map[string]string{
		"OpenPBS": "echo usage: >&2; exit 2",
		"Torque":  "echo '<Data><Job><Job_Id>1.s</Job_Id></Job></Data>'",
		"no jobs": "exit 0",
	} {
		dir := t.TempDir()
		deleted := filepath.Join(dir, "deleted")
		for command, script := range map[string]string{"qstat": qstat, "qdel": ": >" + job.ShellQuote(deleted)} {
			if err := os.WriteFile(filepath.Join(dir, command), []byte("#!/bin/sh\n"+script+"\n"), 0o755); err != nil {
				t.Fatal(err)
			}
		}
		t.Setenv("PATH", dir)
		g := New(new(child.Runner), nil)
		if _, err := g.status(context.Background(), cell{}, []task{{1, 1}}); err == nil {
			t.Errorf("%s: its answer was accepted", name)
		}
		_, err := g.Cancel(context.Background(), "1", nil)
		if _, missing := os.Stat(deleted); err == nil || missing == nil {
			t.Errorf("%s: qdel was run: %v", name, err)
		}
	}
}

func TestTheLabelsAreEnoughToKnowAJobAndItsCell(t *testing.T) {
	p := process(10, 1, "7.1")
	p.Env += "\x00SGE_TASK_ID=1\x00SGE_TASK_FIRST=1\x00SGE_ROOT=/sge\x00SGE_CELL=c\x00TOKEN=secret"
	p.Env = p.Env.Only(new(GridEngine).Traits().Labels)
	if m, ok := markOf(p); !ok || m.Owner.ID != "7.1" || cellIn(p.Env.Get).String() != "/sge/c" {
		t.Errorf("got %+v from %q", m, p.Env)
	}
}

func TestSettingsMayContinueOnTheNextLine(t *testing.T) {
	settings := parseSettings("#global:\ngid_range   7-8, \\\n   20\nexecd_spool_dir /s\n", " ")
	if gids := parseGIDs(settings["gid_range"]); len(gids) != 3 || gids[2] != 20 || settings["execd_spool_dir"] != "/s" {
		t.Errorf("got %v from %q", gids, settings)
	}
}
