//go:build linux

package e2e

import (
	"os"
	"syscall"
	"testing"
	"time"
)

// qstat stands in for PBS, which cannot be installed, with the answers that its
// source gives. A job is a file of attributes in the folder "pbs".
func (b *box) qstat() {
	b.program("qdel", `echo "$@" >> "$HOME/deleted"`)
	b.program("qstat", `cd "$HOME/pbs" 2>&- || { echo "qstat: cannot connect to server srv (errno=15010)" >&2; exit 255; }
[ "$1" = -f ] || exit 2; shift
for id; do
	[ -e "$id.srv" ] && id=$id.srv
	case $(cat "$id" 2>/dev/null) in
	"") echo "qstat: Unknown Job Id $id" >&2; code=153 ;;
	finished) echo "qstat: $id Job has finished, use -x or -H to obtain historical job information" >&2; code=35 ;;
	private) echo "qstat: Unauthorized Request  $id" >&2; code=159 ;;
	silent) ;;
	*) echo "Job Id: $id"; sed 's/^/    /' "$id"; echo ;;
	esac
done
exit ${code:-0}`)
}

func (b *box) pbsJob(id string, command ...string) *box {
	b.in(id).with("PBS_JOBID="+id, "PBS_JOBCOOKIE=1").start(command...)
	b.in(id).pid("ready")
	return b.in(id)
}

func TestPBSVerdicts(t *testing.T) {
	asUser(t, func(b *box) {
		b.qstat()
		later := time.Now().UTC().Add(time.Hour).Format(time.ANSIC)
		cases := map[string]struct {
			attributes string
			ended      bool
		}{
			"1.srv": {"", true}, "2.srv": {"finished", true}, "3.srv": {"job_state = C", true}, "4[2].srv": {"job_state = X", true},
			"5.srv": {"job_state = H\nrun_count = 1", true}, "6.srv": {"job_state = R\nrun_count = 2\nstime = " + later, true},
			"7.srv": {"job_state = R\nctime = " + later, true}, "11.srv": {"job_state = R\nrun_count = 1", false}, "4[3].srv": {"job_state = R", false},
			"12.srv": {"job_state = S", false}, "13.srv": {"job_state = Q", false}, "14.srv": {"job_state = M", false},
			"15.srv": {"private", false}, "16.srv": {"silent", false}, "17": {"", false},
		}
		for id := range cases {
			b.pbsJob(id, "actor", "launch", "setsid")
		}
		exported := b.in("exported")
		exported.with("PBS_JOBID=1.srv").start("actor", "launch", "plain")
		exported.pid("ready")

		b.sweepNow().exits(1).says("cannot connect")
		b.quench("cancel", "pbs:11").exits(2).says("pbs:11.srv")
		b.quench("cancel", "pbs:99.srv").exits(1).says("unverified")
		b.write("deleted", "")
		for id, c := range cases {
			b.in(id).wantAlive()
			b.write("pbs/"+id, c.attributes+"\n")
		}
		b.sweepNow().exits(1).says("Unauthorized", "pbs:14.srv is unknown", "pbs:16.srv is unknown", "pbs:17 is unknown")
		for id, c := range cases {
			equal(b, id+" is gone", !b.in(id).locked(), c.ended)
		}
		exported.wantAlive()

		b.quench("cancel", "pbs:11").exits(0)
		b.in("11.srv").wantGone()
		equal(b, "qdel", b.read("deleted"), "11\n")
		b.quench("cancel", "pbs:99").exits(3)
	})
}

func TestThePBSEpilogue(t *testing.T) {
	asRoot(t, func(b *box) {
		b.must(syscall.Mount(b.in("bin").dir, "/usr/local/bin", "", syscall.MS_BIND, ""))
		b.program("quench", `exec `+os.Getenv(binVar)+`/quench "$@" --timeout 1s --grace 1s`)
		b.program("pbsnodes", `echo "$@" > "$HOME/offline"`)
		epilogue := os.Getenv(binVar) + "/packaging/pbs/epilogue.sh"
		ended, live := b.pbsJob("1.srv", "actor", "launch", "setsid"), b.pbsJob("11.srv", "actor", "hold", "deaf", "nvidia0")
		b.with("PBS_JOBID=1.srv", "PBS_JOBCOOKIE=1").run(epilogue, "1.srv").exits(0)
		ended.wantGone()
		live.wantAlive()
		equal(b, "offline", b.exists("offline"), false)

		b.smi(`used0=4000 apps="GPU-aaaa, $(cat 11.srv/ready), 4000\n"`)
		b.run(epilogue, "11.srv").exits(1)
		equal(b, "offline", b.read("offline"), "-o box\n")
	}, twoGPUs()...)
}

func TestASchedulersFailureCountsForAJobThatKeepsReplacingItself(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("qstat", "sleep 0.2; echo cannot connect >&2; exit 1")
		b.with("PBS_JOBID=1.srv", "PBS_JOBCOOKIE=1").start("sh", "-c", "actor launch fork-and-exit & echo $! > launcher")
		b.pid("ready")
		launcher := b.pid("launcher")
		b.must(syscall.Kill(launcher, syscall.SIGKILL))
		b.until("the launcher to go", func() bool { return !alive(launcher) })
		b.sweepNow().exits(1).says("cannot connect")
	})
}
