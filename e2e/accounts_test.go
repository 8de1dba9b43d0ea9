//go:build linux

package e2e

// These tests show that an ordinary user can turn root against nobody else, and can get in no other user's way.

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

const aliceUID, bobUID = 61001, 61002

// user returns the box of an account with a home of its own.
func (b *box) user(uid int) *box {
	id := strconv.Itoa(uid)
	home := b.in(id)
	b.must(os.Chown(home.dir, uid, uid))
	home.prefix = []string{"setpriv", "--reuid", id, "--regid", id, "--clear-groups"}
	return home.with("HOME="+home.dir, "QUENCH_STATE_DIR="+home.path("state"))
}

// orphan starts a run and kills its keepers.
func (b *box) orphan(name string, flags ...string) {
	b.Helper()
	b.supervise(name, append(flags, "actor", "count", "got")...)
	b.pid("got.ready")
	b.record(name)
	b.killKeepers(name)
}

// record waits until a run's record names its main process, and returns its path.
func (b *box) record(name string) (path string) {
	b.Helper()
	root := strings.TrimSpace(b.sh("echo $QUENCH_STATE_DIR").out)
	b.until("the record of "+name, func() bool {
		paths, _ := filepath.Glob(root + "/*/" + name + "@????????????.json")
		var run job.Run
		if len(paths) > 0 {
			path = paths[0]
			_ = json.Unmarshal([]byte(b.read(path)), &run)
		}
		return run.Main.PID != 0
	})
	return path
}

func identity(b *box, pid int) job.ID {
	_, rest, _ := strings.Cut(b.read(fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	start, err := strconv.ParseUint(strings.Fields(rest)[19], 10, 64)
	b.must(err)
	return job.ID{PID: pid, Start: start}
}

func wearing(tag job.Tag, command ...string) []string {
	return append([]string{"prlimit", fmt.Sprintf("--locks=%d:", uint64(tag))}, command...)
}

func TestACopiedTagStopsOnlyItsWearer(t *testing.T) {
	asRoot(t, func(b *box) {
		victims := []*box{b.user(bobUID), b.in("root")}
		for i, victim := range victims {
			victim.supervise("train", "actor", "hold", "open")
			victim.pid("ready")
			tag := job.RunID(victim.show("train").ID).Tag().As(job.RoleSupervisor)
			alice := b.user(aliceUID).in(fmt.Sprint("copy", i))
			alice.orphan("hers", append([]string{"--"}, wearing(tag)...)...)
			b.watchAWhile()
			victim.wantAlive()
			victim.quench("cancel", "train").exits(0)
			equal(b, "teardown", victim.read("teardown"), "train cancelled 143\n")
		}
	})
}

func TestAUsersRecordSpeaksOnlyForThatUser(t *testing.T) {
	forgeries := map[string]func(b *box, path, forged string){
		"in place": func(b *box, path, forged string) { b.must(os.WriteFile(path, []byte(forged), 0)) },
		"by a link to a file of root's": func(b *box, path, forged string) {
			b.must(os.Remove(path))
			b.must(os.Symlink(b.write("roots.json", forged), path))
		},
		"in a file of root's": func(b *box, path, forged string) { b.write(path, forged) },
	}
	t.Parallel()
	for name, forge := range forgeries {
		t.Run(name, func(t *testing.T) {
			asRoot(t, func(b *box) {
				b.program("ssh", `echo "$@" >> `+b.path("ssh-calls"))
				victim := b.user(bobUID)
				pid := victim.hold(".", "open")
				alice := b.user(aliceUID)
				alice.orphan("x")
				path := alice.record("x")
				var run job.Run
				b.must(json.Unmarshal([]byte(b.read(path)), &run))
				run.Main, run.AccountUID = identity(b, pid), new(bobUID)
				run.Nodes = &job.Nodes{Hosts: []string{"n9"}}
				run.Teardown.Command = "id -u >> " + alice.path("ran")
				for _, uid := range []int{0, bobUID, aliceUID} {
					run.UID = uid
					forged, err := json.Marshal(run)
					b.must(err)
					forge(b, path, `{"version":1,`+string(forged[1:]))
					b.quench("sweep", "--yes", "--now")
					victim.wantAlive()
				}
				equal(b, "root's calls of ssh", b.read("ssh-calls"), "")
				equal(b, "who else ran the teardown", strings.ReplaceAll(alice.read("ran"), fmt.Sprintln(aliceUID), ""), "")
			})
		})
	}
}

func TestRootReadsOnlySmallRegularRecords(t *testing.T) {
	asRoot(t, func(b *box) {
		for uid, create := range map[int]string{aliceUID: "truncate -s 1G", bobUID: "mkfifo"} {
			user := b.user(uid)
			user.sh("mkdir -p state/box; " + create + " state/box/x@1.json").exits(0)
			user.with("QUENCH_RUN=x@1").hold(".", "open")
		}
		b.quench("sweep", "--yes").exits(0).says("x@1 is unknown", "larger than the limit of 1 MiB", "no regular file")
	})
}

func TestSudoWithAUsersEnvironmentGivesThatUserNoPower(t *testing.T) {
	asRoot(t, func(b *box) {
		b.sh(`mount -t tmpfs none ~root`).exits(0)
		alice, victim := b.user(aliceUID), b.user(bobUID)
		pid := victim.hold(".", "open")
		alice.orphan("hers")
		owed, err := json.Marshal(job.StopRecord{
			Authority: "slurm", Job: "slurm:1 ", ID: "1", Owed: true, Members: []job.ID{identity(b, pid)},
			Boot: strings.TrimSpace(b.read("/proc/sys/kernel/random/boot_id")), UID: bobUID,
		})
		b.must(err)
		precious := b.write("precious/file", "")
		b.sh("touch -d 2001-01-01 " + precious).exits(0)
		alice.with(`OWED={"version":1,` + string(owed[1:])).sh(`mkdir -p state/box/owed .config/quench
			echo "$OWED" > state/box/owed/x.json; ln -s ../../../precious state/box/stops
			printf '[[table]]\nstatus_command = "id -u > ran"\nmatch = "env:HOME"\n' > .config/quench/config.toml`).exits(0)

		sudo := *alice
		sudo.prefix = nil
		sudo.quench("sweep", "--yes").exits(0).says("takes only its shared_daemons")
		sudo.quench("run", "true").exits(0)
		alice.wantGone()
		victim.wantAlive()
		equal(b, "her teardown", alice.read("teardown"), "hers supervisor-lost 125\n")
		equal(b, "root's file is there", b.exists(precious), true)
		equal(b, "her command has run", alice.exists("ran"), false)
		secret := b.write("secret.toml", "hunter2 = 1")
		b.must(os.Chmod(secret, 0o600))
		alice.run("ln", "-sf", secret, ".config/quench/config.toml").exits(0)
		sudo.quench("ls").exits(0).omits("hunter2")
		equal(b, "root's files in her home", b.run("find", alice.dir, "-user", "root").out, "")
	})
}

func TestAUsersTeardownGetsItsOwnLogAndRootsLimit(t *testing.T) {
	asRoot(t, func(b *box) {
		alice := b.user(aliceUID)
		alice.orphan("loud", "--teardown", `printf '\033[2Jforged\n' >&2; echo leaked >&7; id -u`)
		b.sh("quench sweep --yes 7> secret").exits(0).omits("forged").says("user 61001")
		equal(b, "root's descriptor", b.read("secret"), "")
		log := b.sh("cat " + alice.path("state/box/loud@*+output.log")).exits(0)
		log.says("forged", "61001")

		slow := alice.in("slow")
		slow.orphan("slow", "--teardown", "sleep 1000", "--teardown-timeout", "365d", "--timeout", "365d")
		b.quench("sweep", "--yes", "--teardown-timeout", "1s").exits(1).
			says("was killed after 1s", "waiting for the teardown of slow@")
	})
}

func TestSquattedNamesBlockNothing(t *testing.T) {
	need(t, "python3")
	asRoot(t, func(b *box) {
		var ns syscall.Stat_t
		b.must(syscall.Stat("/proc/self/ns/pid", &ns))
		const squat = `import socket, sys, time
held = [socket.socket(socket.AF_UNIX) for _ in sys.argv[2:]]
for s, name in zip(held, sys.argv[2:]):
    s.bind("\0" + name)
    if sys.argv[1] == "listens": s.listen(0)
open("ready", "w").write("1"); time.sleep(1000)`
		for _, how := range []string{"binds", "listens"} {
			alice, bob := b.user(aliceUID).in(how), b.user(bobUID).in(how)
			name := func(purpose string) string {
				return fmt.Sprintf("quench/%s/%d/%d/%08x", purpose, ns.Ino, bobUID, job.NameHash(how))
			}
			alice.start("python3", "-c", squat, how, name("run"), name("stop"), name("stop")+"/X")
			alice.pid("ready")
			bob.orphan(how, "--grace", "1s")
			bob.quench("run", "--name", how, "true").exits(125).says("still alive")
			var cancels []*proc
			for range 4 {
				cancels = append(cancels, bob.start("quench", "cancel", how))
			}
			for _, cancel := range cancels {
				cancel.wait().exits(0)
			}
			equal(b, "signals", bob.read("got"), "TERM\n")
			equal(b, "teardown", bob.read("teardown"), how+" cancelled 143\n")
		}
	})
}

func TestAStrangersLabelNeitherHidesARunNorSpoilsItsEnd(t *testing.T) {
	asRoot(t, func(b *box) {
		alice := b.user(aliceUID)
		for i, keepers := range []string{"live", "dead"} {
			bob := b.user(bobUID).in(keepers)
			// It is older than the run, and its record has the same id.
			older := alice.in(keepers)
			older.start("sh", "-c", `until [ -s id ]; do sleep 0.01; done; QUENCH_RUN=$(cat id) exec actor hold open`)
			bob.supervise("train", "actor", "count", "got")
			bob.pid("got.ready")
			id := job.RunID(bob.show("train").ID)
			older.write("id", string(id))
			older.pid("ready")
			tagged := older.in("tagged")
			tagged.start(wearing(id.Tag(), "actor", "hold", "open")...)
			tagged.pid("ready")
			if i == 1 {
				bob.record("train")
				bob.killKeepers("train")
			}
			b.quench("cancel", "--all", "--user", fmt.Sprint(bobUID), "--yes", "--json").exits(0).receipt(job.Gone)
			bob.wantGone()
			equal(b, "teardown", bob.read("teardown"), "train cancelled 143\n")
			bob.quench("run", "--name", "train", "--replace", "true").exits(0)
			older.wantAlive()
			tagged.wantAlive()
		}
	})
}

func TestOneUsersLeftoversPauseOnlyTheirOwn(t *testing.T) {
	asRoot(t, func(b *box) {
		alice, bob := b.user(aliceUID), b.user(bobUID)
		for _, name := range []string{"a", "b"} {
			alice.in(name).orphan(name)
		}
		bob.orphan("train")
		b.quench("sweep", "--yes", "--max-stops", "1").exits(1).says("2 jobs have ended at once")
		bob.wantGone()
		alice.in("a").wantAlive()
	})
}

func TestAKeepersTagIsNoWayOutOfAnAccount(t *testing.T) {
	asRoot(t, func(b *box) {
		alice := b.user(aliceUID)
		alice.in("real").supervise("real", "actor", "hold", "open")
		alice.in("real").pid("ready")
		deaf := wearing(job.RunID("x@1").Tag().As(job.RoleSupervisor), "env", "--ignore-signal", "actor", "hold", "open")
		alice.start(deaf...)
		alice.pid("ready")
		b.quench("cancel", "--account", fmt.Sprint(aliceUID), "--yes", "--grace", "200ms").exits(0)
		alice.wantGone()
		equal(b, "a real run's teardown", alice.read("real/teardown"), "real cancelled 143\n")
	})
}

func TestAStrangersVariablesDoNotHideASchedulersLeftover(t *testing.T) {
	asRoot(t, func(b *box) {
		b.program("squeue", `echo '7|CANCELLED|1|1|1|0|61002|n1|'`)
		b.program("scontrol", "echo ClusterName = here")
		inJob := func(uid int, cluster string) *box {
			user := b.user(uid)
			user.with("SLURM_JOB_ID=7", "SLURMD_NODENAME=n1", "SLURM_CLUSTER_NAME="+cluster).hold(".", "open")
			return user
		}
		alice, bob := inJob(aliceUID, "elsewhere"), inJob(bobUID, "here")
		b.sweepNow().exits(1).says("cluster elsewhere")
		bob.wantGone()
		alice.wantAlive()
	})
}

func TestRootsWatchAndAUsersCancelMakeOneStop(t *testing.T) {
	asRoot(t, func(b *box) {
		bob := b.user(bobUID)
		b.sqlite("db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'cancelled', NULL), (3, 'running', NULL)")
		for _, name := range []string{"db", b.write("ran", "")} {
			b.must(os.Chmod(b.path(name), 0o666))
		}
		flags := func(teardown string) []string {
			return []string{
				"--db", b.path("db"), "--table", "runs", "--match", "env:RUN_ID", "--grace", "2s",
				"--teardown", teardown + " $QUENCH_RUN_NAME >> " + b.path("ran"),
			}
		}
		// The jobs' environment does not lead root to the ledger of the user's cancels.
		worker := bob.with("QUENCH_STATE_DIR=" + bob.path("other"))
		first, second, third := worker.simulator("1"), worker.simulator("2"), bob.simulator("3")
		watch := b.start(slices.Concat([]string{"quench", "watch", "--interval", "20ms", "--user", "all"}, flags("echo"))...)
		cancel := func(id, teardown string) *proc {
			return bob.start(slices.Concat([]string{"quench", "cancel", id}, flags(teardown))...)
		}
		second.untilHas("got", "TERM") // Root leads this stop, and the user the others.
		for _, p := range []*proc{cancel("2", "echo"), cancel("1", "echo"), cancel("3", "echo his")} {
			p.wait().exits(0)
		}
		b.until("the watch to finish", func() bool { return strings.Count(b.read(watch.err), "msg=stopped") >= 3 })
		watch.stop()
		for _, sim := range []*box{first, second, third} {
			equal(b, "signals", sim.read("got"), "TERM\n")
		}
		ran := strings.Split(strings.TrimSpace(b.read("ran")), "\n")
		equal(b, "teardowns", strings.Join(slices.Sorted(slices.Values(ran)), ","), "1,2,3,his 3")
	})
}

func TestARecordWithAnUnexpectedOwnerIsUnknown(t *testing.T) {
	asRoot(t, func(b *box) {
		bob := b.user(bobUID)
		bob.orphan("train")
		b.sh("chown -R 0:0 " + bob.path("state") + "; chmod -R a+rwX " + bob.path("state")).exits(0)
		for _, viewer := range []*box{b, bob} {
			rows := viewer.jobs()
			equal(b, "verdict", fmt.Sprint(len(rows), rows[0].Verdict, rows[0].Why), fmt.Sprint(1, job.Unknown, "its record has an unexpected owner"))
			viewer.quench("sweep", "--yes").exits(0)
			bob.wantAlive()
		}
		bob.quench("cancel", "train", "--now").exits(0).says("no teardown was run")
		bob.wantGone()
		equal(b, "teardown", bob.read("teardown"), "")
	})
}
