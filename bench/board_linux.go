package main

import (
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/authority/rows"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

func board() {
	var files syscall.Rlimit
	must(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files))
	must(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files)) // This lets the pooler inherit the limit that Go has raised.
	server, err := sandbox.Postgres(os.Getenv("HOME"))
	must(err)
	db, err := sql.Open(server.Driver, server.DSN)
	must(err)
	until(func() bool { return db.Ping() == nil })
	_, err = db.Exec(`CREATE TABLE runs (id integer PRIMARY KEY, status text);
		INSERT INTO runs SELECT i, 'running' FROM generate_series(0, 2000) i;
		CREATE FUNCTION n() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NOTIFY quench; RETURN NULL; END $$;
		CREATE TRIGGER n AFTER UPDATE ON runs FOR EACH STATEMENT EXECUTE FUNCTION n()`)
	must(err)
	waitedCancels(server.URL, db, 1100, "from the stop, with LISTEN", 100, "--notify", "quench")
	waitedCancels(server.URL, db, 1200, "from its start, polled", 2000)

	pooler, err := sandbox.PgBouncer(os.Getenv("HOME"))
	must(err)
	few, many := serverLoad(pooler.URL, 100), serverLoad(pooler.URL, 1000)
	row("PostgreSQL's share of a core under 1,000 announcing watches", fmt.Sprintf("%.1f%%", many),
		fmt.Sprintf("under 100: %.1f%%", few), many/few, 10, "×")
}

// waitedCancels cancels from a process table of its own, which has none of the jobs.
func waitedCancels(url string, db *sql.DB, firstID int, how string, mark float64, flags ...string) {
	table := []string{"--db", url, "--table", "runs", "--match", "env:RUN_ID"}
	watch := start(".", append(append([]string{"quench", "watch", "--announce"}, table...), flags...)...)
	var worst time.Duration
	for id := firstID; id < firstID+7; id++ {
		sim := start(".", "env", fmt.Sprint("RUN_ID=", id), "sleep", "100000")
		until(func() bool {
			return db.QueryRow("SELECT 1 FROM quench_jobs WHERE job_id = $1", fmt.Sprint(id)).Scan(new(int)) == nil
		})
		elsewhere := []string{
			"unshare",
			"--pid",
			"--fork",
			"--mount-proc",
			"quench",
			"cancel",
			"--wait",
			"1m",
			fmt.Sprint(id),
		}
		began := time.Now()
		cancel := start(".", append(elsewhere, table...)...)
		_ = sim.Wait() // It dies of TERM.
		if len(flags) > 0 {
			began = time.Now()
		}
		must(cancel.Wait())
		worst = max(worst, time.Since(began))
	}
	must(watch.Process.Kill())
	_ = watch.Wait()
	row("`cancel --wait` returns, worst of 7: "+how, "", "", worst.Seconds()*1000, mark, " ms")
}

// serverLoad has this many clients do each second what a watch with one job does,
// and returns the server's CPU use in percent.
func serverLoad(url string, watches int) float64 {
	const warm, measured = 5 * time.Second, 10 * time.Second
	ctx := context.Background()
	var passes atomic.Int64
	var all sync.WaitGroup
	end := time.Now().Add(warm + measured)
	for n := range watches {
		table, err := rows.Open(job.Table{DB: url, Table: "runs", Match: "env:RUN_ID"}, &child.Runner{})
		must(err)
		id := fmt.Sprint(n)
		post, subjects := job.Post{
			Key:  id,
			Host: "n" + id,
			Beat: time.Second,
		}, []job.Subject{
			{Key: table.Traits().KeyOf(id)},
		}
		all.Go(func() {
			time.Sleep(rand.N(warm / 2))
			changes := []job.Holding{{ID: id, Stage: job.Held}}
			for tick := time.Tick(time.Second); time.Now().Before(end); <-tick {
				if table.Ask(ctx, subjects)[0].Verdict == job.Wanted && table.Announce(ctx, post, changes) == nil {
					passes.Add(1)
				}
				changes = nil
			}
		})
	}
	time.Sleep(warm)
	before, begun := postgresSeconds(), passes.Load()
	time.Sleep(measured)
	used, done := postgresSeconds()-before, passes.Load()-begun
	all.Wait()
	if wanted := float64(watches) * measured.Seconds(); float64(done) < 0.95*wanted {
		must(fmt.Errorf("%d watches made only %d of %.0f passes", watches, done, wanted))
	}
	return 100 * used / measured.Seconds()
}

func postgresSeconds() (sum float64) {
	for _, path := range glob("/proc/[0-9]*/comm") {
		var pid int
		_, _ = fmt.Sscanf(path, "/proc/%d/", &pid) // The pattern has a number there.
		if name, _ := os.ReadFile(path); string(name) == "postgres\n" {
			sum += cpuSeconds(pid)
		}
	}
	return sum
}
