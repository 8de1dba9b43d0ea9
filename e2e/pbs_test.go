//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/skips"
)

// qstat stands in for PBS, which cannot be installed. A job is a file of attributes in the folder "pbs".
// Its qdel does what PBS does without a cgroup hook: it kills the job's session.
func (b *box) qstat() {
	const connect = `cd "$HOME/pbs" 2>&- || { printf 'Connection refused\n%s: cannot connect to server srv (errno=15010)\n' "${0##*/}" >&2; exit 255; }
`
	b.program("qdel", `echo "$@" >> "$HOME/deleted"; `+connect+`
id=${1%%.*}.srv
[ -e "$id" ] || { echo "qdel: Unknown Job Id $id" >&2; exit 153; }
[ ! -e "$id.session" ] || { kill -KILL $(ps -o pid= -s "$(cat "$id.session")") 2>&-; echo finished > "$id.new"; mv "$id.new" "$id"; }`)
	b.program("qstat", connect+`[ "$1" = -f ] || exit 2; shift
for asked; do
	case $asked in *.*) ;; *) asked=$asked.srv ;; esac
	id=${asked%.test}
	case $(cat "$id" 2>/dev/null) in
	"") echo "qstat: Unknown Job Id $asked" >&2; code=153 ;;
	finished) echo "qstat: $id Job has finished, use -x or -H to obtain historical job information" >&2; code=35 ;;
	private) echo "qstat: Unauthorized Request  $id" >&2; code=159 ;;
	silent) ;;
	*) echo "Job Id: $id"; sed '/^\t/!s/^/    /' "$id"; echo ;;
	esac
done
exit ${code:-0}`)
}

func TestThePBSStandInAnswersAsOpenPBSDid(t *testing.T) {
	// Each transcript is a command, its output and its exit code, with the server's name as the stand-in has it.
	transcripts := map[string]string{}
	for _, name := range []string{"running", "rerun", "subjobs", "finished", "unknown", "server-down"} {
		capture := skips.Capture(t, "schedulers/pbs-qstat-"+name+".txt")
		transcripts[name] = strings.ReplaceAll(string(capture), "node0", "srv")
	}
	asRoot(t, func(b *box) {
		b.qstat()
		replay := func(name, command string) {
			_, rest, found := strings.Cut(transcripts[name], "$ "+command+"\n")
			equal(b, name+" has "+command, found, true)
			answer := b.run("sh", "-fc", command+` 2>&1; echo "exit $?"`).out
			equal(b, command, answer, rest[:min(len(answer), len(rest))])
		}
		replay("server-down", "qstat -f 1.srv")
		b.write("pbs/6.srv", "finished\n")
		for _, name := range []string{"running", "rerun", "subjobs"} {
			for _, listing := range strings.Split(transcripts[name], "Job Id: ")[1:] {
				listing, _, _ = strings.Cut(listing, "\n\n")
				id, attributes, _ := strings.Cut(strings.ReplaceAll(listing, "\n    ", "\n"), "\n")
				b.write("pbs/"+id, attributes+"\n")
			}
		}
		replay("running", "qstat -f 1.srv")
		replay("rerun", "qstat -f 4.srv")
		replay("subjobs", "qstat -f 3[1].srv.test 3[2].srv.test")
		replay("finished", "qstat -f 6.srv")
		for _, command := range []string{"qstat -f 0.srv", "qstat -f 99", "qdel 99"} {
			replay("unknown", command)
		}
		b.run("qstat", "-f", "0.srv", "1.srv", "99.srv.test").exits(153).says("Job Id: 1.srv\n", "Unknown Job Id 99.srv.test\n")
	})
}

// pbsServer starts jobs for the stand-in, with the variables, attributes and output files that OpenPBS gives them.
type pbsServer struct {
	root *box
	jobs *int
}

func (p pbsServer) submit(folder *box) string {
	*p.jobs++
	id := fmt.Sprint(*p.jobs, ".srv")
	// Until a job ends, its output is in the spool.
	output, errors := p.root.in("spool").path(id+".OU"), p.root.in("spool").path(id+".ER")
	now, user := time.Now().UTC().Format(time.ANSIC), strings.TrimSpace(folder.run("id", "-un").out)
	p.root.write("pbs/"+id, strings.Join([]string{
		"Job_Name = job.sh", "Job_Owner = " + user + "@box", "job_state = R", "server = srv", "ctime = " + now,
		"exec_host = box/0", "stime = " + now, "euser = " + user, "run_count = 1\n",
	}, "\n"))
	// Only the job has its variables, and not the daemon above it.
	launch := fmt.Sprintf("PBS_JOBID=%s PBS_JOBCOOKIE=%032X PBS_JOBNAME=job.sh PBS_ENVIRONMENT=PBS_BATCH PBS_O_WORKDIR=$PWD "+
		"setsid ./job.sh >%s 2>%s & echo $! >$HOME/pbs/%[1]s.session; wait", id, *p.jobs, output, errors)
	folder.start("pbs_mom", "-c", launch)
	p.root.pid("pbs/" + id + ".session")
	return id
}

func (p pbsServer) remove(id string) { p.root.run("qdel", id).exits(0) }

func (p pbsServer) cancelled(id string) bool { return p.root.run("qstat", "-f", id).code == 35 }

func (p pbsServer) crash() { p.root.must(os.RemoveAll(p.root.path("pbs"))) }

func pbsOwner(t *testing.T, body func(owner)) {
	asUser(t, func(b *box) {
		b.qstat()
		b.alias("pbs_mom", "sh")
		b.program("pbsnodes", "")
		body(owner{box: b, scheduler: pbsServer{b, new(int)}, kind: "pbs", escape: "open"})
	})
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

		b.sweepNow().exits(1).says("Connection refused")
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
		b.run("cat", "offline").says("-o -C quench: ", fmt.Sprint("pid ", live.pid("ready")), " box\n")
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
