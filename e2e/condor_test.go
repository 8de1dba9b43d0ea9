//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

const condorQ = "condor/bin/condor_q"

// pool stands in for HTCondor's daemons, which cannot be installed. The real
// condor_q answers, from a file of ads for each schedd; a schedd without one is down.
type pool struct{ *box }

func newPool(b *box) pool {
	b.program("condor_q", `cd "$HOME"; echo >> calls; export CONDOR_CONFIG=/dev/null _CONDOR_NO_DNS=true _CONDOR_DEFAULT_DOMAIN_NAME=test _CONDOR_NETWORK_HOSTNAME=box.test
[ "$1" = -name ] && [ -e "$2.ads" ] || exec `+installed(condorQ)+` -allusers -json
ads=$2.ads; shift 2; exec `+installed(condorQ)+` -jobads "$ads" "$@"`)
	b.program("condor_rm", `echo "$@" >> "$HOME/removed"`)
	b.write("bin/condor_starter", b.read(installed("sh")))
	return pool{b}
}

func jobAd(schedd, id string, status int, more ...string) string {
	cluster, proc, _ := strings.Cut(id, ".")
	return fmt.Sprintf("ClusterId = %s\nProcId = %s\nJobStatus = %d\nGlobalJobId = \"%s#%s#1000\"\nJobCurrentStartDate = 1000\n%s\n",
		cluster, proc, status, schedd, id, strings.Join(append(more, ""), "\n"))
}

// execute starts a job as a starter does, and returns its folder and the starter.
func (p pool) execute(schedd, id, command string) (*box, *proc) {
	b := p.in(schedd + id)
	b.write("ad", jobAd(schedd, id, 2))
	starter := b.start("condor_starter", "-c", `d=$PWD/dir_$$; mkdir $d; cp ad $d/.job.ad
_CONDOR_JOB_AD=$d/.job.ad _CONDOR_SCRATCH_DIR=$d CONDOR_STARTER_PID=$$ setsid sh -c 'exec env _CONDOR_ANCESTOR_$PPID=$$:1:1 sh -c "$0"' "$0" & mkfifo idle; read x < idle`, command)
	b.pid("ready")
	return b, starter
}

func (p *proc) kill() {
	p.signal(syscall.SIGKILL)
	p.wait()
}

func TestCondorVerdicts(t *testing.T) {
	need(t, condorQ)
	asUser(t, func(b *box) {
		p := newPool(b)
		ads := ""
		ended := map[*box]bool{}
		for i, c := range []struct {
			status       int // 0 is absent
			starterLives bool
			more         string
			ended        bool
		}{
			{status: 0, starterLives: true, ended: true}, {status: 3, starterLives: true, ended: true}, {status: 4, ended: true},
			{status: 2, starterLives: true}, {status: 2}, {status: 6}, {status: 7}, {status: 5, starterLives: true}, {status: 1, starterLives: true},
			{status: 5, ended: true}, {status: 1, ended: true},
			{status: 2, more: "JobCurrentStartDate = 2000", ended: true},
			{status: 2, more: `GlobalJobId = "sub#12.12#2000"`, ended: true},
		} {
			id := fmt.Sprint("12.", i)
			dir, starter := p.execute("sub", id, "exec actor launch double-fork")
			if ended[dir] = c.ended; c.status != 0 {
				ads += jobAd("sub", id, c.status, c.more)
			}
			if !c.starterLives {
				starter.kill()
			}
		}
		// Another schedd has a job with the first one's id.
		namesake, _ := p.execute("other", "12.0", "exec actor launch plain")
		ended[namesake] = false

		b.sweepNow().exits(1).says("condor:12.0 is unknown")
		b.write("other.ads", jobAd("other", "12.0", 2))
		b.write("sub.ads", ads)
		for dir := range ended {
			dir.wantAlive()
		}
		b.quench("cancel", "condor:12.0").exits(2).says("ambiguous")
		b.write("calls", "")
		b.sweepNow().exits(0)
		if calls := strings.Count(b.read("calls"), "\n"); calls > 5 {
			b.Errorf("%d calls to two schedds", calls)
		}
		for dir, isEnded := range ended {
			equal(b, dir.dir+" is gone", !dir.locked(), isEnded)
		}
		b.quench("cancel", "condor:12.3").exits(0)
		b.in("sub12.3").wantGone()
		equal(b, "condor_rm", b.read("removed"), "-name sub 12.3\n")
	})
}

func TestCondorsOwnTechniques(t *testing.T) {
	need(t, condorQ)
	asRoot(t, func(b *box) {
		p := newPool(b)
		b.program("condor_config_val", `case $1 in USE_GID*) echo True ;; MIN*) echo 750 ;; MAX*) echo 759 ;; DEDICATED*) echo 'nob.dy' ;; esac`)
		b.write("sub.ads", jobAd("sub", "1.9", 2))
		actor := os.Getenv(binVar) + "/actor launch "
		var leftovers []*box
		for i, command := range []string{
			"(env -i " + actor + "plain &); sleep 1000",
			"(env -i $(env | grep ANCESTOR) setsid " + actor + "plain &); sleep 1000",
			"exec setpriv --groups 750 sh -c '(env -i setsid " + actor + "plain &); sleep 1000'",
			"exec " + strings.Join(asNobody(), " ") + " sh -c '(env -i setsid " + actor + "plain &); sleep 1000'",
		} {
			dir, _ := p.execute("sub", fmt.Sprint("1.", i), command)
			leftovers = append(leftovers, dir)
		}
		nameless, starter := p.execute("sub", "1.4", "exec actor launch setsid")
		starter.kill()
		nameless.sh("rm -r dir_*")

		live, _ := p.execute("sub", "1.9", "exec setpriv --groups 751 sh -c '(env -i setsid "+actor+"plain &); sleep 1000'")
		daemon := b.in("daemon")
		daemon.with("_CONDOR_ANCESTOR_31000=31001:1:1", "_CONDOR_ANCESTOR_31001=31002:1:1").start("actor", "launch", "plain")
		daemon.pid("ready")

		b.sweepNow("--dry-run").says("[group", "[marker", "[gid", "[account")
		b.sweepNow().exits(0)
		for _, dir := range append(leftovers, nameless) {
			dir.wantGone()
		}
		live.wantAlive()
		daemon.wantAlive()
		b.run("pgrep", "-c", "condor_starter").says("5")
	})
}

func TestTheCondorJobWrapper(t *testing.T) {
	need(t, condorQ)
	asUser(t, func(b *box) {
		p := newPool(b)
		wrapper := "exec " + os.Getenv(binVar) + "/packaging/htcondor/job-wrapper.sh actor launch double-fork"
		dir, starter := p.execute("sub", "3.0", wrapper)
		starter.kill()
		dir.untilGone()

		dir, _ = p.execute("sub", "3.1", wrapper)
		dir.sh("rm -r dir_*")
		b.write("sub.ads", jobAd("sub", "3.1", 3))
		equal(b, "verdict without the ad", b.verdicts()["condor:3.1"], job.Ended)
		b.sweepNow().exits(0)
		dir.wantGone()
	})
}

func TestSweepFindsNodesInCondorsHistory(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("condor_history", `printf 'slot1_1@exec7\nundefined\nslot2@exec7\n'`)
		b.program("ssh", "exit 255")
		b.sweepNow("--all-nodes").exits(1).says("[exec7] FAILED", "1/2 node(s)")
	})
}

func TestCondorJobsInContainersAreToldApart(t *testing.T) {
	need(t, condorQ)
	asRoot(t, func(b *box) {
		newPool(b)
		b.in("srv")
		for _, id := range []string{"1.0", "2.0"} {
			b.in(id).write(".job.ad", jobAd("sub", id, 2))
			b.in(id).with("_CONDOR_JOB_AD="+b.path("srv/.job.ad")).start("unshare", "--mount", "sh", "-c", "mount --bind . ../srv && exec actor launch plain")
			b.in(id).pid("ready")
		}
		b.write("sub.ads", jobAd("sub", "1.0", 3)+jobAd("sub", "2.0", 2))
		b.sweepNow().exits(0)
		b.in("1.0").wantGone()
		b.in("2.0").wantAlive()
	})
}
