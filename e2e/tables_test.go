//go:build linux

package e2e

import (
	"database/sql"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

// waitForLocks ends the name of a SQLite file that a watch may be writing to.
const waitForLocks = "?_pragma=busy_timeout(9000)"

// sqlite makes a database with a table "runs".
func (b *box) sqlite(name string, statements ...string) {
	db, err := sql.Open("sqlite", b.path(name)+waitForLocks)
	b.must(err)
	defer db.Close()
	for _, statement := range append([]string{"CREATE TABLE IF NOT EXISTS runs (id, status, outcome)"}, statements...) {
		_, err := db.Exec(statement)
		b.must(err)
	}
}

func TestOneTablesProcessesAreNeverJudgedByAnothersRows(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("prod.db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.sqlite("staging.db", "INSERT INTO runs VALUES (7, 'cancelled', NULL)")
		b.write(".config/quench/config.toml", `
[[table]]
db = "prod.db"
table = "runs"
match = "env:RUN_ID"
[[table]]
db = "staging.db"
table = "runs"
match = "env:STAGING_ID"`)
		prod, staging := b.simulator("7"), b.in("staging")
		staging.with("STAGING_ID=7").start("actor", "launch", "plain")
		staging.pid("ready")
		b.quench("cancel", "row:runs/7").exits(2).says("several")
		b.sweepNow("--db", "other.db", "--table", "runs").exits(2).says("several")
		b.sweepNow("--db", "staging.db", "--table", "runs").exits(0)
		staging.wantGone()
		b.with("QUENCH_DB=staging.db").sweepNow().exits(0)
		prod.wantAlive()
	})
}

func TestAFaultyTableInTheFileStopsOnlyASweep(t *testing.T) {
	asUser(t, func(b *box) {
		b.write(".config/quench/config.toml", "[[table]]\ndb = '$DATABASE_URL'\ntable = 'runs'")
		b.sweepNow().exits(2).says("$DATABASE_URL", "not set")
		b.quench("ls").exits(0).says("going on without")
		ended := b.pbsJob("1.srv", "actor", "launch", "plain")
		b.sweepNow("--declare-ended", "pbs:1.srv").exits(0)
		ended.wantGone()
		b.sweepNow("--declare-ended", "slurm:abc").exits(2)

		b.write(".config/quench/config.toml", "[watch]\nintervall = 1")
		b.run(os.Getenv(binVar)+"/packaging/htcondor/job-wrapper.sh", "echo", "it ran").exits(0).says("it ran")
	})
}

func TestAnInterruptedStopIsNotResumedOnceItsRowIsWantedAgain(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'cancelled'")
		sim := d.simulator("1")
		w := d.watch("--grace", "1h")
		sim.untilHas("got", "TERM")
		d.until("the intent", func() bool { return strings.Contains(d.sh("cat state/box/owed/*.json").out, "members") })
		w.kill()
		d.set(1, "'running'")
		d.sweep().exits(0)
		sim.wantAlive()
		equal(d.box, "stops still owed", d.sh("ls state/box/owed").out, "")
	})
}

func TestReadingLeavesNoFileBesideAnotherUsersSQLite(t *testing.T) {
	asRoot(t, func(b *box) {
		b.in("shared").sqlite("w.db", "PRAGMA journal_mode = WAL", "INSERT INTO runs VALUES (7, 'cancelled', NULL)")
		reader := b.nobody()
		sim := reader.with("RUN_ID=7").start("sleep", "1000")
		b.until("the verdict", func() bool {
			return strings.Contains(reader.quench("ls", "--db", "shared/w.db", "--table", "runs", "--match", "env:RUN_ID").exits(0).out, "LEFTOVER")
		})
		equal(b, "the folder", b.run("ls", "shared").out, "w.db\n")
		sim.kill()
	})
}

func TestSQLiteIsReadAfterAWriterDiedInATransaction(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		need(t, "python3")
		d.set(1, "'running'")
		sim := d.simulator("1")
		// With so small a cache, the change reaches the file before any commit.
		d.run("python3", "-c", `if True:
			import os, sqlite3
			db = sqlite3.connect("my runs.db")
			db.execute("PRAGMA cache_size = 1")
			db.execute("UPDATE runs SET status = 'cancelled'")
			db.execute("INSERT INTO runs VALUES (2, 'queued', zeroblob(1000000))")
			os._exit(0)`).exits(0)
		d.run("test", "-s", "my runs.db-journal").exits(0)
		d.quench(d.args("ls")...).exits(0).says("status running")
		d.sweep().exits(0)
		sim.wantAlive()
	})
}

func TestAnUntypedSQLiteIDReachesOnStopped(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.exec("CREATE TABLE loose (id, status, outcome)", "INSERT INTO loose VALUES (7, 'cancelled', NULL)")
		d.simulator("7")
		d.sweep("--table", "loose", "--on-stopped", "UPDATE loose SET outcome = :outcome WHERE id = :id").exits(0)
		equal(d.box, "outcome", d.cell("SELECT outcome FROM loose"), "gone")
	})
}

func TestPostgresRolesQueriesAndOtherClientsOptions(t *testing.T) {
	onDatabase(t, "postgres", func(d *database) {
		d.set(1, "'running'")
		d.simulator("1")
		d.exec("CREATE ROLE reader LOGIN PASSWORD '"+sandbox.Password+"'", "GRANT SELECT (id, status) ON runs TO reader", "CREATE ROLE odd SUPERUSER LOGIN PASSWORD 'p@ss;a=b'")
		for _, url := range []string{
			strings.Replace(d.URL, "app:", "reader:", 1), strings.Replace(d.URL, "postgresql", "postgis", 1),
			strings.Replace(d.URL, "app:"+sandbox.Password, "odd:p@ss;a=b", 1), "host=127.0.0.1 user=odd password=p@ss;a=b dbname=postgres",
			d.URL + "?keepalives=1&gssencmode=disable&encoding=utf8&pool_max_conns=4",
		} {
			d.quench(d.args("ls", "--db", url)...).exits(0).says("status running")
		}
		d.sweep("--db", d.URL+"?ssl=true").exits(1).says("TLS")
		for _, url := range []string{"Host=127.0.0.1;Username=app;Password=" + sandbox.Password, "postgresql://localhost:5432/" + sandbox.Password + "@127.0.0.1/postgres"} {
			d.sweep("--db", url).exits(2)
		}
		d.quench(d.args("ls", "--query", "SELECT id, status FROM runs WHERE id = ANY(:ids)")...).says("status running")
		d.quench(d.args("ls", "--query", "SELECT id, status FROM runs WHERE id = any(:ids::int[])")...).says("status running")
		d.sweep("--query", "SELECT id, status FROM runs WHERE id IN (:ids) AND 1 / (id - 1) = 1").exits(1).says("division by zero")
	})
}

func TestACancelOutwaitsAHeartbeatInASerializableDatabase(t *testing.T) {
	onDatabase(t, "postgres", func(d *database) {
		d.set(1, "'running'")
		d.simulator("1")
		d.exec("ALTER DATABASE postgres SET default_transaction_isolation = serializable")
		heartbeat, err := d.db.Begin()
		d.must(err)
		_, err = heartbeat.Exec("UPDATE runs SET outcome = 'beat'")
		d.must(err)
		cancel := d.start(append([]string{"quench"}, d.args("cancel", "--grace", "200ms", "1")...)...)
		d.until("the cancel to wait", func() bool { return d.cell("SELECT 1 FROM pg_locks WHERE NOT granted") != "" })
		d.must(heartbeat.Commit())
		cancel.wait().exits(0)
		equal(d.box, "status", d.cell("SELECT status FROM runs"), "cancelled")
	})
}

func TestARequestForTLSIsNeverDropped(t *testing.T) {
	onDatabase(t, "mariadb", func(d *database) {
		for _, options := range []string{"ssl-mode=REQUIRED", "sslMode=REQUIRED", "sslmode=require", "ssl_verify_cert=true", "useSSL=true"} {
			d.sweep("--db", d.URL+"?"+options).exits(1).says("TLS")
		}
		d.sweep("--db", d.URL+"?sslmode=sometimes").exits(2)
		d.sweep("--db", d.URL+"?ssl_ca=missing.pem").exits(2).says("missing.pem")
		d.sweep("--db", d.URL+"?ssl-mode=DISABLED").exits(0)
	})
}

func TestABareIDIsNoRowsWhileAnotherTableCannotBeOpened(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("prod.db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.write(".config/quench/config.toml", "[[table]]\ndb = 'prod.db'\ntable = 'runs'\nmatch = 'env:RUN_ID'\n[[table]]\ndb = '$EVAL_DB'\ntable = 'runs'")
		sim := b.simulator("7")
		b.quench("cancel", "7").exits(3)
		b.quench("cancel", "row:runs/7").exits(2).says("several")
		sim.wantAlive()
	})
}

func TestALaterHolderDoesNotTakeALaterBystanderWithIt(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.sqlite("r.db", "INSERT INTO runs VALUES (1, 'cancelled', NULL)")
		sweep := func() result {
			return b.sweepNow("--db", "r.db", "--table", "runs", "--match", "env:RUN_ID", "--now").exits(0)
		}
		b.simulator("1")
		sweep()
		plot := b.simulator("1")
		b.with("RUN_ID=1").hold("holder", "open", "nvidia0")
		sweep().says("started after")
		b.in("holder").wantGone()
		sweep().says("started after")
		plot.wantAlive()
	}, twoGPUs()...)
}

func TestTheHooksOfAnInterruptedStopSpareTheNextAttempt(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		hooks := []string{"--teardown", "touch torn", "--on-stopped", recordOutcome}
		d.set(1, "'cancelled'")
		sim := d.simulator("1")
		w := d.watch(append(hooks, "--grace", "1h")...)
		d.until("the intent", func() bool { return strings.Contains(d.sh("cat state/box/owed/*.json").out, "members") })
		w.kill()
		d.must(syscall.Kill(sim.pid("got.ready"), syscall.SIGKILL))
		sim.untilGone()
		d.set(1, "'running'")
		d.simulator("1")
		d.sweep(hooks...).exits(0)
		equal(d.box, "the teardown ran", d.exists("torn"), false)
		equal(d.box, "outcome", d.cell("SELECT outcome FROM runs"), "")
	})
}

func TestEachHookRunsOnceAndOnlyTheRunsOwnTeardown(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.exec("CREATE TABLE log (id)")
		d.set(1, "'cancelled'")
		d.with("RUN_ID=1").supervise("t", "actor", "count", "got")
		d.pid("got.ready")
		d.sweep("--teardown", "echo table >> teardown", "--on-stopped", "INSERT INTO log VALUES (:id); UPDATE runs SET outcome = 'x' WHERE id = :id AND status = 'never'").exits(0)
		equal(d.box, "teardowns", d.read("teardown"), "t cancelled 143\n")
		equal(d.box, "reports", d.cell("SELECT count(*) FROM log"), "1")
	})
}

func TestARelativeSQLitePathHoldsOnOtherNodes(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		b.sqlite("r.db", "INSERT INTO runs VALUES (1, 'running', NULL)")
		sim := b.on("n1", "RUN_ID=1 actor launch plain")
		sim.pid("ready")
		b.quench("cancel", "--db", "r.db", "--table", "runs", "--match", "env:RUN_ID", "--hostfile", "hosts", "1").exits(0)
		sim.wantGone()
	})
}

func TestHeldMemoryIsCheckedAgainThoughTheRowHasFinished(t *testing.T) {
	t.Parallel()
	need(t, "ssh-agent")
	inRun := []string{"quench", "run", "--timeout", "1s", "--"}
	withAgent := slices.Concat(inRun, []string{"sh", "-c", `ssh-agent -a agent >/dev/null; exec "$@"`, "sh"})
	for name, launcher := range map[string][]string{"plain": nil, "run": inRun, "daemon": withAgent} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) {
				b.smi(`[ -s ready ] && [ ! -e freed ] && used0=4000 apps="GPU-aaaa, $(cat ready), 4000\n"`)
				b.sqlite("runs.db", "INSERT INTO runs VALUES (7, 'running', NULL)")
				cancel := []string{"cancel", "--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID", "--timeout", "1s", "7"}
				b.with("RUN_ID=7").start(append(launcher, "actor", "hold", "open", "nvidia0")...)
				b.pid("ready")
				b.quench(cancel...).exits(1).says("gpu-held")
				for _, status := range []string{"failed", "completed"} {
					b.sqlite("runs.db", "UPDATE runs SET status = '"+status+"'")
					b.quench(cancel...).exits(1).says("gpu-held")
				}
				b.write("freed", "")
				b.sqlite("runs.db", "UPDATE runs SET status = 'cancelled'")
				b.quench(cancel...).exits(0)
			}, twoGPUs()...)
		})
	}
}

func TestASweepDoesNotPassOverAnAttemptThatItHasNeverSeenWanted(t *testing.T) {
	need(t, "tmux")
	asRoot(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (7, 'cancelled', NULL)")
		table := []string{"--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID"}
		b.with("RUN_ID=7", "SHELL=/bin/sh").start("sh", "-c", "tmux -S socket new -d; exec actor hold open neuron0")
		b.pid("ready")
		b.sweepNow(table...).exits(0)
		next := b.in("next")
		next.with("RUN_ID=7").start("sh", "-c", "sleep 0.1; actor hold open neuron0; true")
		next.pid("ready")
		b.sweepNow(table...).exits(1).says("may have been requeued")
		b.quench(append([]string{"cancel", "7"}, table...)...).exits(0)
		next.wantGone()
		b.sh("tmux -S socket kill-server").exits(0)
	}, "neuron0")
}

func TestARowsTeardownWaitsForItsTrainerInTmux(t *testing.T) {
	need(t, "tmux")
	asRoot(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		cancel := []string{"cancel", "--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID", "--teardown", "echo >>torn", "7"}
		b.with("RUN_ID=7", "SHELL=/bin/sh").start("sh", "-c", "tmux -S socket new -d 'exec actor hold open neuron0'; exec sleep 1000")
		b.pid("ready")
		for range 2 {
			b.quench(cancel...).exits(1).says("gpu-held", "own work")
			equal(b, "teardowns beside the trainer", b.read("torn"), "")
		}
		b.sh("tmux -S socket kill-server").exits(0)
		b.until("the end of the holder", func() bool { return !b.locked() })
		b.quench(cancel...)
		equal(b, "teardowns after it", b.read("torn"), "\n")
	}, "neuron0")
}

// administer runs statements with the rights to change a MySQL or MariaDB server's settings.
func (d *database) administer(statements ...string) {
	admin := *d
	if d.kind == "mariadb" {
		var err error
		admin.db, err = sql.Open(d.Driver, strings.Replace(d.DSN, "app:", "admin:", 1))
		d.must(err)
		defer admin.db.Close()
	}
	admin.exec(statements...)
}

func TestMySQLWithoutAutocommitAndWithHugeIDs(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"mariadb", "mysql"} {
		t.Run(kind, func(t *testing.T) {
			onDatabase(t, kind, func(d *database) {
				const id, next = "17900000000000000001", "17900000000000000002"
				d.exec("ALTER TABLE runs MODIFY id BIGINT UNSIGNED",
					"INSERT INTO runs (id, status) VALUES ("+id+", 'running'), ("+next+", 'running')")
				d.administer("SET GLOBAL autocommit = 0")
				cancelled, neighbour := d.simulator(id), d.simulator(next)
				d.quench(d.args("cancel", "--grace", "200ms", "--on-stopped", "UPDATE runs SET outcome = :outcome WHERE id = :id", id)...).exits(0)
				cancelled.wantGone()
				const all = "SELECT GROUP_CONCAT(status, COALESCE(outcome, '') ORDER BY id) FROM runs"
				equal(d.box, "the rows", d.cell(all), "cancelledgone,running")
				neighbour.wantAlive()
			})
		})
	}
}

func TestAWatchThatNoCancelCouldFindIsRefused(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.quench("watch", "--db", d.URL, "--query", "SELECT id, status FROM runs", "--announce").exits(2).says("needs --table")
	})
}

func TestAMariaDBReplicaWithANamedConnectionIsNotBelieved(t *testing.T) {
	onDatabase(t, "mariadb", func(d *database) {
		d.set(1, "'cancelled'")
		d.administer("GRANT REPLICA MONITOR ON *.* TO app@'127.0.0.1'",
			"CHANGE MASTER 'main' TO MASTER_HOST = '127.0.0.1', MASTER_PORT = 9", "SET GLOBAL read_only = 1")
		sim := d.simulator("1")
		d.sweep().exits(1).says("not streaming")
		sim.wantAlive()
	})
}

func TestFlagsThatDescribeTheirOwnTableLeaveTheConfiguredOnesAlone(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(7, "'cancelled'")
		d.exec("CREATE TABLE evals (id, status)", "INSERT INTO evals VALUES (7, 'running')")
		table := func(name, variable string) string {
			return fmt.Sprintf("[[table]]\ndb = %q\ntable = %q\nmatch = \"env:%s\"\n", d.URL, name, variable)
		}
		both := d.write("both.toml", table("runs", "RUN_ID")+table("evals", "EVAL_ID"))
		evals := d.write("evals.toml", table("evals", "EVAL_ID"))
		run, eval := d.simulator("7"), d.with("EVAL_ID=7").simulator("")
		const query = "SELECT id, status FROM runs -- and not evals"

		d.quench("sweep", "--config", both, "--yes", "--now", "--query", query).exits(2).says("say with --table")
		// The second cancel finds the row ended, and its job verified.
		for range 2 {
			d.quench("cancel", "--config", evals, "--now", "--query", query, "--match", "env:RUN_ID", "row:query/7").exits(0)
		}
		run.wantGone()
		eval.wantAlive()
		equal(d.box, "the other table's row", d.cell("SELECT status FROM evals"), "running")

		const uuid = "0123456789abcdef0123456789abcdef"
		d.sqlite("mlflow.db", "DROP TABLE runs", "CREATE TABLE runs (run_uuid, status)", "INSERT INTO runs VALUES ('"+uuid+"', 'KILLED')")
		tracked := d.with("MLFLOW_RUN_ID=" + uuid).simulator("")
		// Another application's claim does not replace the variable.
		d.quench("claim", "--pid", fmt.Sprint(tracked.pid("got.ready")), "1").exits(0)
		d.quench("sweep", "--config", both, "--yes", "--now", "--preset", "mlflow", "--db", "mlflow.db").exits(0)
		tracked.wantGone()
	})
}

func TestATrialOfAnotherOptunaFileIsSpared(t *testing.T) {
	asUser(t, func(b *box) {
		for i, file := range []string{"a.db", "b.db"} {
			b.sqlite(file, "CREATE TABLE trials (trial_id INTEGER, state TEXT)", "INSERT INTO trials VALUES (1, 'RUNNING')")
			b.start("sh", "-c", fmt.Sprintf("exec 3<%s; quench claim 1; sleep 100%d; :", file, i))
		}
		b.sqlite("metrics.db")
		// A file in WAL mode has its tables in its log at first.
		b.sh("cp metrics.db c.db; cp b.db c.db-wal").exits(0)
		b.start("sh", "-c", "exec 3<c.db 4<c.db-wal; quench claim 1; sleep 1003; :")
		logged := b.await("sleep 1003")
		b.start("sh", "-c", "exec 3<metrics.db; quench claim 1; sleep 1002; :")
		ours, theirs, trainer := b.await("sleep 1000"), b.await("sleep 1001"), b.await("sleep 1002")
		b.quench("cancel", "--db", "a.db", "--preset", "optuna", "1").exits(0)
		equal(b, "our trial lives", alive(ours) || alive(trainer), false)
		equal(b, "the other file's trial lives", alive(theirs) && alive(logged), true)
	})
}

func TestAKeyKeepsAClaimToItsTable(t *testing.T) {
	asUser(t, func(b *box) {
		for _, file := range []string{"a.db", "b.db", "c.db"} {
			b.sqlite(file, "INSERT INTO runs VALUES (1, 'running', NULL)")
		}
		b.start("sh", "-c", "quench claim --key a 1; quench claim --key b --release; sleep 1000; :")
		b.start("sh", "-c", "quench claim --key a 1; quench claim --key 'b: 2' 1; sleep 1001; :")
		b.start("sh", "-c", "quench claim 1; sleep 1002; :")
		first, second, keyless := b.await("sleep 1000"), b.await("sleep 1001"), b.await("sleep 1002")
		cancel := func(file, match string) string {
			b.quench("cancel", "--db", file, "--table", "runs", "--match", match, "1").exits(0)
			return fmt.Sprint(alive(first), alive(second), alive(keyless))
		}
		equal(b, "who outlives a's row", cancel("a.db", "claim:a"), "false true true")
		equal(b, "who outlives the row without a key", cancel("c.db", "claim"), "false true false")
		equal(b, "who outlives b's row", cancel("b.db", "claim:b: 2"), "false false false")

		b.quench("claim", "--key", "", "1").exits(2).says("key is 1 to 255")
		b.quench("ls", "--db", "a.db", "--table", "runs", "--match", "claim:").exits(2).says("key is 1 to 255")
	})
}

func TestEachKeysQueryHasStopsOfItsOwn(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'cancelled', NULL)")
		keys := []string{"a", "b"}
		for i, key := range keys {
			b.start("sh", "-c", fmt.Sprintf("quench claim --key %s 1; sleep 100%d; :", key, i))
			b.await(fmt.Sprint("sleep 100", i))
		}
		for _, key := range keys {
			b.quench("sweep", "--yes", "--db", "runs.db", "--table", "runs", "--query", "SELECT id, status FROM runs",
				"--match", "claim:"+key, "--teardown", "echo "+key+" >> torn").exits(0)
		}
		equal(b, "the teardowns", b.read("torn"), "a\nb\n")
	})
}

func TestWhatAdoptsAClaimInTheBackgroundIsNotClaimed(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		// The shell may have gone before the claim looks for its caller.
		b.write("reaper.py", `import ctypes, os
PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
ctypes.CDLL(None).prctl(PR_SET_NAME, b"tini")
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
os.system("(sleep 0.2; exec quench claim 1) &")
exit(os.waitstatus_to_exitcode(os.wait()[1]))`)
		b.run("python3", "reaper.py").exits(2).says("its caller has gone on")
	})
}

func TestAChildThatClaimsAnotherApplicationsRowsGoesWithItsJob(t *testing.T) {
	asUser(t, func(b *box) {
		const uuid = "0123456789abcdef0123456789abcdef"
		b.sqlite("mlflow.db", "DROP TABLE runs", "CREATE TABLE runs (run_uuid, status)", "INSERT INTO runs VALUES ('"+uuid+"', 'RUNNING')")
		b.write("study.sh", "quench claim 1; trap 'quench claim 2' TERM; echo $$ > ready; while :; do sleep 0.05; done")
		b.start("sh", "-c", "quench claim "+uuid+"; sh study.sh; :")
		study := b.pid("ready")
		b.quench("cancel", "--db", "mlflow.db", "--preset", "mlflow", "--grace", "1s", uuid).exits(0)
		equal(b, "the child lives", alive(study), false)
	})
}

func TestAWorkerReleasesTheClaimThatRootHasMadeForIt(t *testing.T) {
	asRoot(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL)")
		user := b.ordinary()
		user.start("sleep", "1001")
		worker := b.await("sleep 1001")
		b.quench("claim", "--pid", fmt.Sprint(worker), "1").exits(0)
		user.quench("claim", "--release", "--pid", fmt.Sprint(worker)).exits(0)
		b.quench("cancel", "--db", "runs.db", "--table", "runs", "--match", "claim", "--user", "all", "1").says("no process to stop")
		equal(b, "the worker lives", alive(worker), true)
	})
}

func TestAClaimInAPrivateFolderIsWarnedOf(t *testing.T) {
	asRoot(t, func(b *box) {
		const claim, warning = "quench claim --pid $$ 1; :", "private /var/tmp"
		b.run("unshare", "--mount", "sh", "-c", claim).exits(0).omits(warning)
		b.run("unshare", "--mount", "sh", "-c", "mount -t tmpfs tmpfs /var/tmp; "+claim).exits(0).says(warning)
	})
}

func TestAClaimThroughAShellIsItsCallers(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL)")
		b.write("worker.sh", `quench claim 1; sh -c 'quench claim 2 >/dev/null 2>&1 || true'; sleep 1001; :`)
		b.start("sh", "worker.sh")
		task := b.await("sleep 1001")
		flags := []string{"cancel", "--db", "runs.db", "--table", "runs", "--match", "claim"}
		b.quench(append(flags, "1")...)
		equal(b, "the next task lives", alive(task), true)
		b.quench(append(flags, "2")...).exits(0)
		equal(b, "it outlives its own cancel", alive(task), false)

		b.write("worker.sh", `quench claim 2; sh -c 'timeout 9 quench claim --release || echo failed'; sleep 1002; :`)
		b.start("sh", "worker.sh")
		task = b.await("sleep 1002")
		b.quench(append(flags, "2")...)
		equal(b, "the work after a release lives", alive(task), true)

		// A subtask's release is its own, whether it has claimed or not, and even as its shell's last command.
		b.write("worker.sh", `quench claim 1; sh -c 'trap "quench claim --release" EXIT; exit 1; quench claim 3'
sh -c 'quench claim 3; exec quench claim --release'
sh -c 'quench claim 3; exec timeout 9 quench claim --release'; sleep 1003; :`)
		b.start("sh", "worker.sh")
		task = b.await("sleep 1003")
		b.quench(append(flags, "1")...).exits(0)
		equal(b, "the work after a subtask lives", alive(task), false)
	})
}

func TestARestartedWatchKeepsTheStrayOfAUUIDWithoutDashes(t *testing.T) {
	const bare, dashed = "3f2b8c1e111142228333444455556666", "3f2b8c1e-1111-4222-8333-444455556666"
	onDatabase(t, "sqlite", func(d *database) {
		d.exec("DROP TABLE runs", "CREATE TABLE runs (id TEXT, status TEXT)", "INSERT INTO runs VALUES ('"+bare+"', 'running')")
		head := d.node("head")
		d.with("RUN_ID="+bare).start("sh", "-c", `env -i "$(command -v actor)" hold open & until [ -e go ]; do sleep 0.02; done`)
		stray := d.pid("ready")
		w := d.watch("--announce")
		d.untilHeld(dashed, 1)
		d.write("go", "")
		d.untilHas(w.err, "has left")
		w.stop()
		w = d.watch("--announce")
		head.quench(d.args("cancel", "--wait", "2s", "--json", bare)...).exits(1).receipt(job.Unverified)
		w.stop()
		d.quench("cancel", "--pid", fmt.Sprint(stray)).exits(0)
	})
}

func TestAWatchAnnouncesACancelledJobThatItFirstSeesInTmux(t *testing.T) {
	need(t, "tmux")
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'cancelled'")
		d.with("SHELL=/bin/sh", "RUN_ID=1").sh("tmux -S socket new -d 'exec actor hold open'").exits(0)
		d.pid("ready")
		w := d.watch("--announce")
		d.untilHeld("1", 1)
		w.stop()
		d.sh("tmux -S socket kill-server").exits(0)
	})
}

func TestAHelperInItsTmuxDoesNotKeepAVerifiedJobOnTheBoard(t *testing.T) {
	need(t, "tmux")
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		d.with("SHELL=/bin/sh", "RUN_ID=1").start("sh", "-c", "tmux -S socket new -d 'while :; do sleep 0.05; done'; exec sleep 1002")
		d.await("sleep 1002")
		w := d.watch("--announce", "--settle", "1h")
		d.untilHeld("1", 1)
		d.quench(d.args("cancel", "--wait", "1m", "--json", "1")...).exits(0).receipt(job.Gone)
		w.stop()
		d.sh("tmux -S socket kill-server").exits(0)
	})
}

func TestARunThatCancelsItsOwnRowIsKnownToBeGone(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.sqlite("r.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL)")
		for id, match := range map[string]string{"1": "name", "2": "env:RUN_ID"} {
			table := []string{"--db", "r.db", "--table", "runs", "--match", match}
			script := "env -u RUN_ID quench cancel " + strings.Join(table, " ") + " " + id + "; sleep 1000"
			b.with("RUN_ID="+id).supervise(id, "sh", "-c", script).wait()
			b.sweepNow(table...).exits(0)
		}
	}, twoGPUs()...)
}
