//go:build linux

package e2e

import (
	"database/sql"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

const appsPython = "apps/bin/python"

// Each script works for a row, and then, given "read", prints what its application makes of that row.
func realApps() map[string]struct{ script, db, want string } {
	return map[string]struct{ script, db, want string }{
		"mlflow": {`import mlflow
mlflow.set_tracking_uri("sqlite:///app.db")
if reading: print(mlflow.get_run(id).info.status)
else: work(mlflow.start_run().info.run_id)`, "sqlite:///app.db", "KILLED"},
		"optuna": {`import optuna
study = optuna.create_study(storage="sqlite:///app.db", study_name="s", load_if_exists=True)
if reading: optuna.create_study().add_trials(study.trials); print(study.trials[0].state.name)
else: study.optimize(lambda trial: work(trial._trial_id), n_trials=1)`, "app.db", "FAIL"},
		"celery": {`import celery
app = celery.Celery(broker="memory://", backend="db+sqlite:///app.db")
@app.task(bind=True, track_started=True)
def train(self): work(self.request.id)
if reading: print(app.AsyncResult(id).state)
else: train.delay(); app.worker_main(["worker", "--pool=solo"])`, "db+sqlite:///app.db", "REVOKED"},
	}
}

func TestRealApplicationsCanReadWhatACancelWrites(t *testing.T) {
	const claims = `import os, subprocess, sys, time
reading = len(sys.argv) > 1
id = reading and open("id").read()
def work(id):
    subprocess.run(["quench", "claim", str(id)], check=True)
    open("id", "w").write(str(id)); open("pid", "w").write(str(os.getpid())); time.sleep(1000)
`
	t.Parallel()
	for name, app := range realApps() {
		t.Run(name, func(t *testing.T) {
			need(t, appsPython)
			asUser(t, func(b *box) {
				b = b.with("MLFLOW_DISABLE_TELEMETRY=true")
				b.write("worker.py", claims+app.script)
				b.start(installed(appsPython), "worker.py")
				worker := b.pid("pid")
				b.quench("cancel", "--json", "--grace", "1s", "--preset", name, "--db", app.db, b.read("id")).exits(0).receipt(job.Gone)
				equal(b, "the worker lives", alive(worker), false)
				b.run(installed(appsPython), "worker.py", "read").exits(0).says(app.want)
			})
		})
	}
}

func TestPresetsOnTablesWrittenFromSource(t *testing.T) {
	const dashed = "3f2b8c1e-1111-4222-8333-444455556666"
	onDatabase(t, "sqlite", func(d *database) {
		d.exec("DROP TABLE runs", "CREATE TABLE runs (id, run_id, status, run_body)", "INSERT INTO runs VALUES (1, '"+dashed+"', 'STARTED', '')",
			"CREATE TABLE flow_run (id, state_type, state_name)", "INSERT INTO flow_run VALUES ('"+dashed+"', 'RUNNING', 'Running')",
			"CREATE TABLE task_instance (dag_id, run_id, task_id, state)",
			"INSERT INTO task_instance VALUES ('d', 'r', 'train', 'running'), ('d', 'r', 'eval', 'running')")
		task := func(name string) *box {
			d.with("AIRFLOW_CTX_DAG_ID=d", "AIRFLOW_CTX_DAG_RUN_ID=r", "AIRFLOW_CTX_TASK_ID="+name).hold(name, "open")
			return d.in(name)
		}
		train, eval := task("train"), task("eval")
		d.quench("cancel", "--db", d.URL, "--preset", "airflow", "d/r/train").exits(0).says("status failed")
		train.wantGone()
		d.quench("cancel", "--yes", "--env", "AIRFLOW_CTX_DAG_ID=d", "--env", "AIRFLOW_CTX_TASK_ID=train").exits(0)
		eval.wantAlive()

		d.with("PREFECT__FLOW_RUN_ID="+strings.ReplaceAll(dashed, "-", "")).hold("flow", "open")
		d.quench("cancel", "--db", d.URL, "--preset", "prefect", dashed).exits(0).says("status CANCELLED")
		d.in("flow").wantGone()
		d.exec("UPDATE flow_run SET state_type = 'SCHEDULED'")
		d.quench("cancel", "--db", d.URL, "--preset", "prefect", dashed).exits(0)
		d.exec("UPDATE flow_run SET state_type = 'PENDING'")
		d.quench("cancel", "--db", d.URL, "--preset", "prefect", dashed).exits(1).says("unverified")

		// The table is known by its shape, and a worker that has released its claim is spared.
		pooled := fmt.Sprint(d.hold("pooled", "open"))
		d.quench("claim", "--pid", pooled, dashed).exits(0)
		d.quench("ls", "--db", d.URL, "--preset", "dagster").says("row:runs/" + dashed)
		d.quench("claim", "--pid", pooled, "--release").exits(0)
		d.quench("cancel", "--db", d.URL, "--table", "runs", "--id-column", "run_id", "--match", "claim", dashed).says("status CANCELED")
		d.in("pooled").wantAlive()
	})
}

func TestAPooledWorkerThatHasMovedOnKeepsItsNextTask(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL)")
		b.write("pool.sh", `setsid sleep 1001 &
			trap 'trap "" TERM; quench claim 2; trap - TERM; sleep 1002 & wait' TERM
			quench claim 1; touch up; wait`)
		worker := b.start("sh", "pool.sh")
		b.until("the claim", func() bool { return b.exists("up") })
		b.quench("cancel", "--db", "runs.db", "--table", "runs", "--match", "claim", "1").exits(0)
		equal(b, "the worker and its next task live", worker.running() && alive(b.await("sleep 1002")), true)
		equal(b, "the first task's children", len(named("sleep 1001")), 0)
	})
}

func TestAWorkerThatHasMovedOnIsNotTakenByItsOldTag(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL)")
		b.write("pool.sh", `trap 'trap "" TERM; quench claim 2; trap - TERM' TERM
			quench claim 1; touch up
			until [ -e helper ]; do sleep 0.05; done; (sleep 1002 &)
			until [ -e release ]; do sleep 0.05; done; quench claim --release; touch idle; exec sleep 1003`)
		worker := b.start("sh", "pool.sh")
		b.until("the claim", func() bool { return b.exists("up") })
		table := []string{"cancel", "--db", "runs.db", "--table", "runs", "--match", "claim", "1"}
		b.quench(table...).exits(0)

		b.write("helper", "")
		helper := b.await("sleep 1002")
		b.quench(table...).exits(0)
		equal(b, "the next job's helper lives", alive(helper), true)

		// The row is requeued, seen at work elsewhere, and cancelled again.
		b.write("release", "")
		b.await("sleep 1003")
		b.sqlite("runs.db", "UPDATE runs SET status = 'running' WHERE id = 1")
		b.start("sh", "-c", "quench claim 1; exec sleep 1004")
		b.await("sleep 1004")
		b.quench("sweep", "--db", "runs.db", "--table", "runs", "--match", "claim", "--yes").exits(0)
		b.quench(table...).says("sleep 1004")
		equal(b, "the idle worker lives", worker.running(), true)

		b.quench("claim", "--pid", strconv.Itoa(worker.cmd.Process.Pid), "2").exits(0)
		b.quench("cancel", "--db", "runs.db", "--table", "runs", "--match", "claim", "--now", "2").exits(0)
		worker.wait()
		equal(b, "the helper of an earlier task outlives its worker", alive(helper), true)
	})
}

func TestAWorkerThatMovesOnKeepsOnlyWhatItHadBeforeItsFirstClaimOfTheRow(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL)")
		b.write("pool.sh", `trap '' TERM; sleep 1001 & trap - TERM; quench claim 1; sleep 1002 & quench claim 1
			trap 'quench claim 2' TERM; touch up; while :; do wait; done`)
		b.start("bash", "pool.sh")
		b.until("the claims", func() bool { return b.exists("up") })
		helper, trainer := b.await("sleep 1001"), b.await("sleep 1002")
		b.quench("cancel", "--db", "runs.db", "--table", "runs", "--match", "claim", "--grace", "1m", "1").exits(0)
		equal(b, "the helper lives", alive(helper), true)
		equal(b, "the trainer lives", alive(trainer), false)
	})
}

func (d *database) pooler() *sandbox.Server {
	pooler, err := sandbox.PgBouncer(d.dir)
	d.must(err)
	return pooler
}

func TestAPoolerAndAStandby(t *testing.T) {
	need(t, "pgbouncer")
	onDatabase(t, "postgres", func(d *database) {
		d.exec("CREATE SCHEMA app2", "CREATE TABLE app2.runs (id int, status text)", "INSERT INTO app2.runs VALUES (1, 'cancelled')")
		pooled := *d
		pooled.Server = &sandbox.Server{URL: d.pooler().URL + "&schema=app2&pgbouncer=true"}
		sim := d.simulator("1")
		pooled.sweep().exits(0)
		sim.wantGone()

		d.set(2, "'cancelled'")
		d.set(3, "'cancelled'")
		standby := *d
		var err error
		standby.Server, err = sandbox.Standby(d.dir, d.Server)
		d.must(err)
		standby.db, err = sql.Open(standby.Driver, standby.DSN)
		d.must(err)
		d.until("streaming", func() bool { return standby.cell("SELECT status FROM pg_stat_wal_receiver") == "streaming" })
		sim = d.simulator("2")
		standby.sweep().exits(0)
		sim.wantGone()

		standby.exec("SELECT pg_wal_replay_pause()")
		d.until("the pause", func() bool { return standby.cell("SELECT pg_get_wal_replay_pause_state()") == "paused" })
		d.set(3, "'running'")
		sent := d.cell("SELECT pg_current_wal_lsn()")
		d.until("the change to arrive", func() bool { return standby.cell("SELECT (pg_last_wal_receive_lsn() >= '"+sent+"')::text") == "true" })
		sim = d.simulator("3")
		standby.sweep().exits(1).says("standby")
		d.must(d.Crash())
		standby.sweep().exits(1).says("standby")
		sim.wantAlive()
	})
}

func TestMySQLsOwnCertificatesAndReplicas(t *testing.T) {
	onDatabase(t, "mysql", func(d *database) {
		plain := d.URL
		d.set(1, "'cancelled'")
		sim := d.simulator("1")
		d.URL = plain + "?ssl-mode=VERIFY_IDENTITY&ssl-ca=" + d.path("mysql/ca.pem")
		d.sweep().exits(1).says("certificate")
		d.URL = plain + "?ssl-mode=VERIFY_CA&ssl-ca=" + d.path("mysql/client-cert.pem")
		d.sweep().exits(1).says("certificate")
		d.URL = plain + "?port=1"
		d.sweep().exits(1).says(":1")
		d.URL = plain + "?ssl-mode=VERIFY_CA&ssl-ca=" + d.path("mysql/ca.pem")
		d.exec("CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = 1", "SET GLOBAL read_only = 1")
		d.sweep().exits(1).says("replica")
		sim.wantAlive()
		d.exec("SET GLOBAL read_only = 0")
		d.sweep().exits(0)
		sim.wantGone()
	})
}

func TestARunThatHasAnotherRowsJobIsSpared(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL), (3, 'running', NULL)")
		b.write("trial.sh", "quench claim 3; sleep $1; :")
		b.start("sh", "-c", "quench claim 1; quench run -n only -- sh trial.sh 1001; :")
		b.start("sh", "-c", "quench claim 2; quench run -n mixed -- quench run -- sh -c 'sh trial.sh 1002 & sleep 1003'; :")
		only, mixed := b.await("sleep 1001"), b.await("sleep 1002")
		cancel := func(id string) result {
			return b.quench("cancel", "--db", "runs.db", "--table", "runs", "--match", "claim", id)
		}
		cancel("1").exits(0)
		cancel("2").exits(1).says("unverified", "has another row's job")
		equal(b, "the other row's jobs live", alive(only) && alive(mixed), true)
		b.quench("cancel", "only", "mixed").exits(0)
	})
}
