//go:build linux

package e2e

import (
	"context"
	"database/sql"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
	"github.com/quench-run/quench/internal/skips"
)

// database is a real server with a table "runs", or a SQLite file with one.
type database struct {
	*box
	*sandbox.Server
	db   *sql.DB
	kind string
}

func onDatabase(t *testing.T, kind string, body func(*database)) {
	switch _, nameless := user.LookupId(strconv.Itoa(os.Geteuid())); {
	case kind == "postgres" && sandbox.PostgresBin() == "":
		skips.Because(t, "PostgreSQL is not installed")
	case kind == "postgres" && nameless != nil:
		skips.Because(t, "PostgreSQL does not run as a user with no name")
	case kind == "mariadb":
		need(t, "mariadbd", "mariadb-install-db")
	case kind == "mysql":
		need(t, "mysql/bin/mysqld")
	}
	asUser(t, func(b *box) {
		d := &database{box: b, kind: kind, Server: &sandbox.Server{Driver: "sqlite", DSN: b.path("my runs.db") + waitForLocks, URL: "sqlite:///" + b.path("my runs.db")}}
		var err error
		mysql := func(dir string) (*sandbox.Server, error) { return sandbox.MySQL(dir, installed("mysql/bin")) }
		if start := map[string]func(string) (*sandbox.Server, error){"postgres": sandbox.Postgres, "mariadb": sandbox.MariaDB, "mysql": mysql}[kind]; start != nil {
			d.Server, err = start(b.dir)
			b.must(err)
		}
		d.db, err = sql.Open(d.Driver, d.DSN)
		b.must(err)
		d.db.SetMaxIdleConns(0)
		d.until("the database", func() bool { return d.db.Ping() == nil })
		d.exec("CREATE TABLE runs (id INTEGER PRIMARY KEY, status VARCHAR(20), outcome VARCHAR(50))")
		body(d)
	})
}

func (d *database) exec(statements ...string) {
	d.Helper()
	for _, statement := range statements {
		_, err := d.db.Exec(statement)
		d.must(err)
	}
}

func (d *database) set(id int, status string) {
	d.exec(fmt.Sprint("DELETE FROM runs WHERE id = ", id), fmt.Sprintf("INSERT INTO runs (id, status) VALUES (%d, %s)", id, status))
}

func (d *database) cell(query string) string {
	var value sql.NullString
	_ = d.db.QueryRow(query).Scan(&value)
	return value.String
}

func (d *database) args(command string, more ...string) []string {
	return slices.Concat([]string{command, "--db", d.URL, "--table", "runs", "--match", "env:RUN_ID"}, more)
}

func (d *database) sweep(more ...string) result {
	d.Helper()
	return d.quench(d.args("sweep", append([]string{"--yes", "--grace", "200ms"}, more...)...)...).omits(sandbox.Password)
}

func (d *database) watch(more ...string) *proc {
	w := d.start(append([]string{"quench"}, d.args("watch", append([]string{"--interval", "100ms"}, more...)...)...)...)
	d.untilHas(w.err, "watching")
	return w
}

// simulator starts a job with this RUN_ID, which counts its signals in "got".
func (b *box) simulator(id string) *box {
	dir, err := os.MkdirTemp(b.dir, "sim")
	b.must(err)
	sim := b.in(dir)
	sim.with("RUN_ID="+id).start("actor", "count", "got")
	sim.pid("got.ready")
	return sim
}

func (b *box) untilGone() {
	b.Helper()
	b.until("the job in "+b.dir+" to go", func() bool { return !b.locked() })
}

func (p *proc) stop() result {
	p.signal(syscall.SIGTERM)
	return p.wait().exits(0).omits(sandbox.Password)
}

const recordOutcome = "UPDATE runs SET outcome = :outcome WHERE id = :id AND ':id' <> :host"

func TestEveryDatabaseBehavesAlike(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"sqlite", "postgres", "mariadb"} {
		t.Run(kind, func(t *testing.T) {
			onDatabase(t, kind, func(d *database) {
				for _, behaviour := range []func(*database){
					onlyAPositiveAnswerEndsAJob, wrongNamesFailAtStart, cancelDoesBothHalves, idsOfOtherTypes, queriesJoin,
					aLockedTableStopsNothing, watchSurvivesItsOwnDeath, aRequeuedRowKeepsItsNewProcess, anOutageLosesNothing,
				} {
					d.with("RUN_ID=").quench("cancel", "--env", "RUN_ID", "--now", "--yes").exits(0)
					d.must(os.RemoveAll(d.path("state")))
					d.exec("DELETE FROM runs")
					behaviour(d)
				}
			})
		})
	}
}

func onlyAPositiveAnswerEndsAJob(d *database) {
	for id, status := range map[int]string{1: "'running'", 2: "NULL", 3: "'completed'", 7: "' Cancelled '", 8: "'KILLED'"} {
		d.set(id, status)
	}
	ended := []*box{d.simulator("7"), d.simulator("8")}
	var kept []*box
	for _, id := range []string{"1", "2", "3", "4", "07", "7 ", "7.0", "77", "7' OR '1'='1", "99999999999999999999", "9999999999", "\xff", "7\n"} {
		kept = append(kept, d.simulator(id))
	}
	d.quench(d.args("ls")...).exits(0).says("row:runs/7", "LEFTOVER", "status running", "no row")
	d.quench(d.args("show", "row:runs/7")...).exits(0).says("status Cancelled")
	d.quench(d.args("sweep")...).exits(2).says("would stop")
	d.sweep("--max-stops", "1").exits(1).says("--max-stops")
	d.sweep("--settle", "1h").exits(0).says("settling", "planned: ", "2 leftover job(s) still running")
	ended[0].wantAlive()
	equal(d.box, "jobs", len(d.sweep("--json").exits(0).receipt(job.Gone).Jobs), 2)
	for _, sim := range ended {
		sim.wantGone()
	}
	// A plot of the cancelled run is only reported, unless it is the program.
	plot := d.simulator("7")
	d.sweep().exits(0).says("started after its job was stopped")
	for _, sim := range append(kept, plot) {
		sim.wantAlive()
		equal(d.box, "signals", sim.read("got"), "")
	}
	d.sweep("--program", "actor").exits(0)
	plot.wantGone()
}

func wrongNamesFailAtStart(d *database) {
	d.sweep("--table", "rnus").exits(2).says("the tables are", "runs")
	d.quench(d.args("watch", "--status-column", "state")...).exits(2).says(`no column "state"`, "id, status, outcome")
	d.quench(d.args("ls", "--table", "rnus")...).exits(2).says("the tables are")
	d.sweep("--on-stopped", "UPDATE runs SET nope = :outcome WHERE id = :id").exits(2).says("--on-stopped", "nope")
	d.sweep("--table", "runs; DROP TABLE runs").exits(2)
	d.sweep("--query", "SELECT id FROM runs").exits(2).says("the id and then the status")
}

func cancelDoesBothHalves(d *database) {
	d.set(1, "'running'")
	d.set(2, "'Completed'")
	sims := []*box{d.simulator("1"), d.simulator("2"), d.simulator("3"), d.simulator("01")}
	cancel := func(id string) result {
		return d.quench(d.args("cancel", "--now", "--on-stopped", recordOutcome, id)...)
	}
	cancel("01").exits(1).says("not updated")
	equal(d.box, "row 1", d.cell("SELECT status FROM runs WHERE id = 1"), "running")
	cancel("1").exits(0)
	cancel("1").exits(0)
	cancel("2").exits(0).says("Completed")
	cancel("3").exits(1).says("not updated")
	cancel("4").exits(3)
	for was, now := range map[string]string{"timedout": "timedout", "FINISHED_OK": "FINISHED_OK", "RUNNING": "cancelled", "Queued": "cancelled"} {
		d.set(5, "'"+was+"'")
		cancel("5").exits(map[string]int{"RUNNING": 1}[was]).says(was) // A live row may run elsewhere.
		equal(d.box, was, d.cell("SELECT status FROM runs WHERE id = 5"), now)
	}
	for _, sim := range sims {
		sim.wantGone()
	}
	equal(d.box, "rows", d.cell("SELECT status FROM runs WHERE id = 1")+d.cell("SELECT outcome FROM runs WHERE id = 1")+d.cell("SELECT status FROM runs WHERE id = 2"), "cancelledgoneCompleted")
}

func idsOfOtherTypes(d *database) {
	const uuid = "6ba7b810-9dad-11d1-80b4-00c04fd430c8"
	d.exec(map[string][]string{
		"sqlite":   {"CREATE TABLE jobs (uid, state CHECK (state IN ('RUNNING', 'CANCELED')))"},
		"postgres": {"CREATE TYPE state AS ENUM ('RUNNING', 'CANCELED')", "CREATE TABLE jobs (uid UUID PRIMARY KEY, state state)"},
		"mariadb":  {"CREATE TABLE jobs (uid VARCHAR(40) CHARACTER SET latin1 PRIMARY KEY, state ENUM('RUNNING', 'CANCELED'))"},
	}[d.kind]...)
	d.exec("INSERT INTO jobs VALUES ('" + uuid + "', 'RUNNING')")
	names := []string{"--table", "jobs", "--id-column", "uid", "--status-column", "state"}
	d.quench(d.args("cancel", append(names, uuid)...)...).exits(1).says("CANCELED")
	sim, malformed := d.simulator(uuid), d.simulator("not-a-uuid-😀")
	d.sweep(names...).exits(0)
	sim.wantGone()
	malformed.wantAlive()
}

func queriesJoin(d *database) {
	d.exec("CREATE TABLE batches (run INTEGER, state VARCHAR(20))", "INSERT INTO batches VALUES (1, 'halted'), (2, 'halted'), (3, 'halted'), (4, 'halted'), (4, 'going')")
	kept := d.simulator("4")
	d.set(4, "'running'")
	for i, where := range []string{"WHERE r.id IN (:ids)", "WHERE r.id = :id -- not :ids", ";"} {
		d.set(i+1, "'running'")
		sim := d.simulator(fmt.Sprint(i + 1))
		d.sweep("--ended", "halted", "--query", "SELECT r.id, b.state FROM runs r JOIN batches b ON b.run = r.id "+where).exits(0)
		sim.wantGone()
	}
	kept.wantAlive()
}

func (d *database) lock() (unlock func()) {
	conn, err := d.db.Conn(context.Background())
	d.must(err)
	_, err = conn.ExecContext(context.Background(), map[string]string{
		"sqlite": "BEGIN EXCLUSIVE", "postgres": "BEGIN; LOCK TABLE runs", "mariadb": "LOCK TABLES runs WRITE",
	}[d.kind])
	d.must(err)
	return func() { d.must(conn.Close()) }
}

func aLockedTableStopsNothing(d *database) {
	d.set(1, "'cancelled'")
	d.set(2, "'running'")
	first, second := d.simulator("1"), d.simulator("2")
	defer d.lock()()
	d.sweep("--db-timeout", "300ms").exits(1).says("locked")
	first.wantAlive()
	d.quench(d.args("cancel", "--now", "--db-timeout", "300ms", "2")...).exits(1).says("the record was not updated")
	second.wantGone()
}

func watchSurvivesItsOwnDeath(d *database) {
	d.set(1, "'cancelled'")
	d.set(2, "'cancelled'")
	stubborn, obliging := d.simulator("1"), d.simulator("2")
	hooks := []string{"--on-stopped", recordOutcome, "--teardown", logTeardown}
	w := d.watch(append(hooks, "--grace", "1h")...)
	stubborn.untilHas("got", "TERM")
	obliging.untilHas("got", "TERM")
	d.until("the intents", func() bool { return strings.Count(d.sh("ls state/box/owed").out, ".json\n") == 2 })
	w.signal(syscall.SIGKILL)
	w.wait()
	d.must(syscall.Kill(obliging.pid("got.ready"), syscall.SIGKILL))
	obliging.untilGone()

	w = d.watch(append(hooks, "--now")...)
	d.until("both reports", func() bool { return d.cell("SELECT count(*) FROM runs WHERE outcome = 'gone'") == "2" })
	stubborn.wantGone()
	w.stop()
	equal(d.box, "teardowns", d.sh("sort teardown; rm teardown").out, "1 cancelled 143\n2 cancelled 143\n")
	equal(d.box, "audit lines", strings.Count(d.read("state/box/audit.jsonl"), `"outcome":"gone","gpu`), 2)
}

func aRequeuedRowKeepsItsNewProcess(d *database) {
	d.set(1, "'cancelled'")
	old := d.simulator("1")
	w := d.watch("--grace", "1h")
	old.untilHas("got", "TERM")
	d.set(1, "'running'")
	again := d.simulator("1")
	// One slow stop delays no other.
	d.set(2, "'cancelled'")
	d.simulator("2").untilHas("got", "TERM")
	d.quench("cancel", "--now", "--yes", "--env", "RUN_ID=2").exits(0)
	d.must(syscall.Kill(old.pid("got.ready"), syscall.SIGKILL))
	d.until("both stops", func() bool { return strings.Count(d.read(w.err), "msg=stopped") == 2 })
	w.stop()
	again.wantAlive()
	equal(d.box, "signals", again.read("got"), "")
}

func anOutageLosesNothing(d *database) {
	if d.kind == "sqlite" {
		return
	}
	d.set(1, "'cancelled'")
	d.set(2, "'running'")
	first, second := d.simulator("1"), d.simulator("2")
	w := d.watch("--grace", "1h", "--on-stopped", recordOutcome)
	first.untilHas("got", "TERM")
	// The server dies while a query waits on it.
	d.lock()
	sweep := d.start(append([]string{"quench"}, d.args("sweep", "--yes", "--db-timeout", "1h")...)...)
	d.until("a query to wait", func() bool {
		return d.cell(map[string]string{
			"postgres": "SELECT count(*) >= 2 FROM pg_stat_activity WHERE wait_event_type = 'Lock'",
			"mariadb":  "SELECT IF(count(*) >= 2, 'true', '') FROM information_schema.processlist WHERE state LIKE '%lock%'",
		}[d.kind]) == "true"
	})
	d.must(d.Crash())
	sweep.wait().exits(1).omits(sandbox.Password)
	d.must(syscall.Kill(first.pid("got.ready"), syscall.SIGKILL))
	d.untilHas(w.err, "will be tried again")
	w.stop()
	equal(d.box, "signals", second.read("got"), "")

	w = d.watch("--now", "--on-stopped", recordOutcome)
	d.untilHas(w.err, "cannot judge")
	d.must(d.Start())
	d.until("the report", func() bool { return d.cell("SELECT outcome FROM runs WHERE id = 1") == "gone" })
	d.set(2, "'aborted'")
	second.untilGone()
	w.stop()
}

func TestPostgresNotifiesAndTakesTheURLsThatPeopleHave(t *testing.T) {
	onDatabase(t, "postgres", func(d *database) {
		d.set(1, "'running'")
		sim := d.simulator("1")
		for _, url := range []string{
			strings.Replace(d.URL, "postgresql", "postgresql+psycopg2", 1), strings.Replace(d.URL, "postgresql", "postgres", 1) + "?schema=public",
			"host=127.0.0.1 user=app dbname=postgres password=" + sandbox.Password,
		} {
			d.quench(d.args("ls", "--db", url)...).says("status running")
		}
		d.with("PGHOST=127.0.0.1", "PGUSER=app", "PGDATABASE=postgres", "PGPASSWORD="+sandbox.Password).
			quench("ls", "--table", "runs", "--match", "env:RUN_ID").says("status running")
		for _, url := range []string{"postgresql://app:wrong-pw@127.0.0.1/postgres", "postgresql://app:wrong-pw#/%zz@127.0.0.1", "mysql://a:wrong-pw@127.0.0.1:1/a", "oracle://a:wrong-pw@x", "a:wrong-pw@x"} {
			equal(d.box, "fails", d.sweep("--db", url).omits("wrong-pw").code != 0, true)
		}

		// The trigger of docs/database.md.
		d.exec(`CREATE FUNCTION notify_quench() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NOTIFY quench; RETURN NULL; END $$`,
			`CREATE TRIGGER notify_quench AFTER UPDATE OF status ON runs FOR EACH STATEMENT EXECUTE FUNCTION notify_quench()`)
		w := d.watch("--interval", "1h", "--notify", "quench", "--now")
		d.until("LISTEN", func() bool { return d.cell("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'") == "1" })
		d.exec("UPDATE runs SET status = 'cancelled'")
		sim.untilGone()
		w.stop()
	})
}

func get(b *box, path string) (int, string) {
	response, err := http.Get("http://127.0.0.1:9477" + path)
	b.must(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	b.must(err)
	return response.StatusCode, string(body)
}

func TestWatchAsAService(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'cancelled'")
		d.set(2, "'cancelled'")
		first, second := d.simulator("1"), d.simulator("2")
		w := d.watch("--dry-run", "--now")
		d.until("both plans", func() bool { return strings.Count(d.read("state/box/audit.jsonl"), `"planned","gpu`) == 2 })
		w.stop().says("would stop")

		w = d.watch("--max-stops", "1", "--now", "--metrics", "127.0.0.1:9477")
		d.untilHas(w.err, "paused")
		code, _ := get(d.box, "/healthz")
		equal(d.box, "health", code, http.StatusServiceUnavailable)
		equal(d.box, "signals", first.read("got")+second.read("got"), "")
		d.set(2, "'running'")
		d.until("the metrics", func() bool {
			_, text := get(d.box, "/metrics")
			return strings.Contains(text, `quench_stops_total{outcome="gone"} 1`)
		})
		first.wantGone()
		code, _ = get(d.box, "/healthz")
		equal(d.box, "health", code, http.StatusOK)

		// exec changes a process's id but not its identity.
		late := d.in("late")
		d.set(3, "'cancelled'")
		d.run("mkfifo", "late/go").exits(0)
		shell := late.start("sh", "-c", "read x < go; RUN_ID=3 exec sleep 1000")
		_, before := get(d.box, "/metrics")
		d.until("a pass", func() bool { _, now := get(d.box, "/metrics"); return now != before })
		late.sh("echo > go")
		shell.wait().exits(137)

		orphan := d.in("orphan")
		orphan.supervise("orphan", "actor", "launch", "setsid")
		orphan.pid("ready")
		d.killKeepers("orphan")
		orphan.untilHas("teardown", "orphan supervisor-lost 125")
		orphan.wantGone()
		w.stop()
		second.wantAlive()
	})
}

func TestMatchingByNameAndByArgumentFromTheConfiguration(t *testing.T) {
	need(t, "python3")
	onDatabase(t, "sqlite", func(d *database) {
		d.exec("CREATE TABLE sims (id INTEGER PRIMARY KEY, status TEXT)", "INSERT INTO sims VALUES (5, 'cancelled')")
		d.set(7, "'cancelled'")
		d.set(8, "'running'")
		d.write(".config/quench/config.toml", `
[[table]]
db = "$RUNS"
table = "runs"
on_stopped = "`+recordOutcome+`"

[[table]]
db = "my runs.db"
table = "sims"
match = "arg:--run-id"
program = "isaac.py"`)
		d.box = d.with("RUNS=" + d.URL)
		for _, name := range []string{"7", "8"} {
			d.in(name).supervise(name, "actor", "launch", "setsid")
			d.in(name).pid("ready")
		}
		var ended, kept []*proc
		for i, command := range []string{"isaac.py --run-id 5", "-u ./isaac.py --run-id=5", "isaac.py --run-id 55", "plot.py isaac.py --run-id 5", "isaac.py --run-ids 5", "isaac.py --run-id 5 --run-id 6"} {
			sim := d.in(fmt.Sprint("sim", i))
			for _, script := range []string{"isaac.py", "plot.py"} {
				sim.write(script, "import os, time; print(os.getpid(), file=open('ready', 'w')); time.sleep(1000)")
			}
			if p := sim.start(append([]string{"python3"}, strings.Fields(command)...)...); i < 2 {
				ended = append(ended, p)
			} else {
				kept = append(kept, p)
			}
			sim.pid("ready")
		}
		d.quench("sweep", "--yes").exits(0)
		equal(d.box, "by name", d.in("7").read("teardown")+d.cell("SELECT outcome FROM runs WHERE id = 7"), "7 cancelled 143\ngone")
		ended[0].wait().exits(143)
		ended[1].wait().exits(143)
		equal(d.box, "others live", slices.ContainsFunc(kept, func(p *proc) bool { return !p.running() }), false)
		d.in("8").wantAlive()
		d.quench("cancel", "--table", "runs", "8").exits(0)
		equal(d.box, "row 8", d.cell("SELECT status FROM runs WHERE id = 8"), "cancelled")
		d.in("8").wantGone()

		d.quench("sweep", "--yes", "--db", "x.db", "--table", "t", "--match", "arg:--id").exits(2).says("--program")
		d.quench("sweep", "--yes", "--db", "x.db", "--table", "t").exits(2).says("no such file")
		equal(d.box, "a database was created", d.exists("x.db"), false)
		d.write(".config/quench/config.toml", "[[table]]\ndb = 'x'\ntabel = 'runs'")
		d.quench("sweep", "--yes").exits(2).says("line 3", "tabel")
	})
}

func TestAStatusCommandIsAskedAgainJustBeforeSignalling(t *testing.T) {
	asUser(t, func(b *box) {
		sweep := func(command string) result {
			return b.quench("sweep", "--yes", "--now", "--match", "env:RUN_ID", "--status-command", command)
		}
		sim, odd := b.simulator("a1"), b.simulator("$(touch pwned)")
		sweep(`if [ -e asked ]; then echo a1 queued; else touch asked; echo a1 cancelled; fi`).exits(0)
		sweep(`echo a1 cancelled; exit 1`).exits(1)
		sim.wantAlive()
		sweep(`while read id; do echo "$id KILLED"; done`).exits(0)
		sim.wantGone()
		odd.wantAlive()
		equal(b, "an id met a shell", b.exists("pwned"), false)
	})
}

func TestATableCoversOnlyTheCallerUnlessToldMore(t *testing.T) {
	asRoot(t, func(b *box) {
		b.with("RUN_ID=1").start(asNobody("actor", "launch", "plain")...)
		b.pid("ready")
		args := []string{"sweep", "--yes", "--match", "env:RUN_ID", "--status-command", "echo 1 cancelled"}
		b.quench(args...).exits(0)
		b.wantAlive()
		b.quench(append(args, "--user", "all")...).exits(0)
		b.wantGone()

		// A later process with the id is stopped if it holds a device.
		b.in("again").with("RUN_ID=1").start("actor", "hold", "open", "neuron0")
		b.in("again").pid("ready")
		b.quench(args...).exits(0)
		b.in("again").wantGone()
	}, "neuron0")
}

func TestTheRunsTableExample(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		b.run(os.Getenv(binVar)+"/examples/runs-table/demo.sh").exits(0).says("LEFTOVER", "The row now reads: 7 cancelled gone")
		b.run("pgrep", "-f", "sleep 60").exits(1)
	})
}

func TestAResumedStopFindsAChildThatNoLongerMatches(t *testing.T) {
	asUser(t, func(b *box) {
		b.alias("sim", "sh")
		b.start("sim", "-c", "actor count got & wait", "--run-id=7")
		b.pid("got.ready")
		flags := []string{"--match", "arg:--run-id", "--program", "sim", "--status-command", "echo 7 cancelled"}
		w := b.start(append([]string{"quench", "watch", "--grace", "2s", "--timeout", "1h", "--signal", "usr1"}, flags...)...)
		b.until("the intent", func() bool { return strings.Contains(b.sh("cat state/box/owed/*.json").out, "members") })
		b.untilHas("got", "USR1")
		w.kill()
		b.quench(append([]string{"sweep", "--dry-run"}, flags...)...).exits(0).says("would stop")
		b.quench(append([]string{"sweep", "--yes", "--now"}, flags...)...).exits(0)
		b.wantGone()
	})
}

func TestTwoRunsOfARowsNameEndAsOneJob(t *testing.T) {
	need(t, "python3")
	asRoot(t, func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		quick, slow := b.user(bobUID).in("quick"), b.in("slow")
		quick.supervise("7", "actor", "hold", "open")
		slow.supervise("7", "sh", "-c", "trap 'sleep 2; date +%s > ended; exit' TERM; echo $$ > ready; sleep 1000 & wait")
		quick.pid("ready")
		slow.pid("ready")
		b.quench("cancel", "7", "--db", "db", "--table", "runs", "--match", "name", "--user", "all", "--grace", "5s",
			"--on-stopped", "UPDATE runs SET status = strftime('%s', 'now') WHERE id = :id").exits(0)
		quick.wantGone()
		const status = `import sqlite3; print(sqlite3.connect("db").execute("SELECT status FROM runs").fetchone()[0])`
		reported := b.run("python3", "-c", status).exits(0).out
		equal(b, "reported after the slower run's end", reported >= slow.read("ended"), true)
	})
}
