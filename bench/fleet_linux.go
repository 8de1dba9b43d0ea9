package main

import (
	"database/sql"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib" // registers the driver

	"github.com/quench-run/quench/internal/sandbox"
)

// grace is the time given to jobs that ignore TERM. A stop that takes up to
// oneGrace times as long still counts as taking about one grace period.
const (
	grace    = 3 * time.Second
	oneGrace = 1.5
)

// deafJobs starts n jobs that ignore TERM, each with its own variables.
func deafJobs(n int, env func(i int) []string) (jobs []*exec.Cmd) {
	for i := range n {
		jobs = append(jobs, start("deaf", slices.Concat([]string{"env"}, env(i), []string{"actor", "hold", "deaf"})...))
		await("deaf/ready")
	}
	return jobs
}

func schedulers() {
	const script = "#!/bin/sh\necho >> calls; shift; " +
		"for id; do echo \"qstat: $id Job has finished\" >&2; done; exit 35\n"
	must(os.WriteFile("qstat", []byte(script), 0o755))
	sweep := func(n int) (time.Duration, float64) {
		deafJobs(n, func(i int) []string { return []string{fmt.Sprintf("PBS_JOBID=%d.srv", i), "PBS_JOBCOOKIE=1"} })
		took := timed("quench", "sweep", "--yes", "--settle", "0", "--grace", grace.String())
		calls, err := os.ReadFile("calls")
		must(err)
		must(os.Remove("calls"))
		return took, float64(len(calls))
	}
	_, few := sweep(1)
	took, many := sweep(50)
	row("scheduler calls in a sweep of 50 jobs", fmt.Sprint(many), fmt.Sprint("of one: ", few), many/few, 1, "×")
	ratio("sweep of 50 leftovers that ignore TERM", took, "one grace", grace, oneGrace)
}

func database() {
	server, err := sandbox.Postgres(os.Getenv("HOME"))
	must(err)
	db, err := sql.Open(server.Driver, server.DSN)
	must(err)
	until(func() bool { return db.Ping() == nil })
	run := func(statement string) {
		_, err := db.Exec(statement)
		must(err)
	}
	run(`CREATE TABLE runs (id integer PRIMARY KEY, status text); ` +
		`INSERT INTO runs SELECT i, 'running' FROM generate_series(1, 1000) i;
		CREATE FUNCTION n() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NOTIFY quench; RETURN NULL; END $$;
		CREATE TRIGGER n AFTER UPDATE ON runs FOR EACH STATEMENT EXECUTE FUNCTION n()`)
	watching := func(measure func(), flags ...string) {
		args := []string{
			"quench", "watch", "--db", server.URL, "--table", "runs",
			"--match", "env:RUN_ID", "--grace", grace.String(),
		}
		watch := start(".", append(args, flags...)...)
		time.Sleep(500 * time.Millisecond)
		measure()
		must(watch.Process.Kill())
		_ = watch.Wait()
	}
	id := 100
	phase := rand.New(rand.NewPCG(1, 1))
	latency := func(work string, mark float64) func() {
		return func() {
			var worst time.Duration
			for range 7 {
				id++
				job := start(".", "env", fmt.Sprint("RUN_ID=", id), "sleep", "100000")
				time.Sleep(time.Duration(50+phase.IntN(300)) * time.Millisecond)
				run(fmt.Sprint("UPDATE runs SET status = 'cancelled' WHERE id = ", id))
				began := time.Now()
				_ = job.Wait() // it dies of TERM
				worst = max(worst, time.Since(began))
			}
			row("from commit to process gone, worst of 7: "+work, "", "", worst.Seconds()*1000, mark, " ms")
		}
	}
	for _, size := range []string{"1,000 rows", "a million rows"} {
		watching(latency("LISTEN, "+size, 50), "--notify", "quench")
		watching(latency("polled, "+size, 1200))
		if size == "1,000 rows" {
			run("INSERT INTO runs SELECT i, 'done' FROM generate_series(1001, 1000000) i; ANALYZE runs; CHECKPOINT")
		}
	}
	jobs := deafJobs(50, func(i int) []string { return []string{fmt.Sprint("RUN_ID=", i+1)} })
	watching(func() {
		run("UPDATE runs SET status = 'cancelled' WHERE id <= 50")
		began := time.Now()
		for _, job := range jobs {
			_ = job.Wait() // it dies of KILL
		}
		ratio("50 rows cancelled at once, ignoring TERM", time.Since(began), "one grace", grace, oneGrace)
	}, "--notify", "quench")
}

func nodes() {
	const count, longGrace = 64, 20 * time.Second
	head, err := sandbox.Cluster(os.Getenv("HOME"), count)
	must(err)
	onHead := func(args ...string) func() time.Duration { return timing(slices.Concat(head, args)...) }
	pdsh := []string{"pdsh", "-S", "-R", "ssh", "-f", "16", "-w", "^hosts"}
	kill := onHead("quench", "kill", "--hostfile", "hosts", "--grace", longGrace.String(), "hold deaf")
	race("`kill` on 64 nodes", "`pdsh true`", 1.2, 3, kill, onHead(append(pdsh, "true")...))
	onHead(append(pdsh, "cd "+os.Getenv("HOME")+"; actor hold deaf </dev/null >/dev/null 2>&1 &")...)()
	ratio("a job that ignores TERM on 64 nodes", kill(), "one grace", longGrace, oneGrace)
}
