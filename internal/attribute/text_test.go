package attribute

import (
	"path"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestWhoRunsTheStringAndWhoOnlyMentionsIt(t *testing.T) {
	for command, want := range map[string]Standing{
		"python train.py": Claimed,
		"bash -c cd . && python -u train.py | tee log":  Claimed,
		"sh -c tail -f train.py.log; python train.py":   Claimed,
		"timeout -s KILL 100 /usr/bin/python3 train.py": Claimed,
		"bash train.py":                                                                                Claimed,
		"ssh n1 python train.py":                                                                       Claimed,
		"quench run --name train.py -- sleep 9":                                                        Claimed,
		"quench run -- python --follow train.py":                                                       Claimed,
		"bash -c cd . && tail -f train.py.log | grep loss":                                             Doubtful,
		"timeout -s KILL 100 tail -f train.py.log":                                                     Doubtful,
		"script -qc vim train.py":                                                                      Doubtful,
		"ssh n1 tail -f train.py.log":                                                                  Doubtful,
		"ssh -o BatchMode=yes n1 quench kill train.py; echo":                                           Doubtful,
		"ssh -F cfg -tp 22 -oBatchMode=yes n1 vim train.py":                                            Doubtful,
		"ssh -F cfg -t n1 python train.py":                                                             Claimed,
		"bash -c cd train.py.d && tail -F x.log | grep loss; true":                                     Doubtful,
		"bash -c cd train.py.d && python x.py":                                                         Claimed,
		"bash -c quench kill old.py; python train.py":                                                  Claimed,
		"bash -c for h in a b; do ssh $h quench kill train.py; done":                                   Doubtful,
		"bash -c python x.py & while true; do tail train.py.log; done":                                 Doubtful,
		"bash -c while pgrep -f train.py; do sleep 1; done; python x.py":                               Doubtful,
		"bash -c tail -F all.log | grep -E 'loss|train.py'; true":                                      Doubtful,
		"bash -c for s in 1 2; do python train.py; done":                                               Claimed,
		"bash -c grep 'a|b' x | python train.py":                                                       Claimed,
		"bash -c for s in 1 2; do quench run -- python train.py; done":                                 Claimed,
		"bash -c quench run --log train.py.log -- python x.py; true":                                   Doubtful,
		"bash -c (tail -F train.py.log); true":                                                         Doubtful,
		"bash -c while [ -n $(pgrep -f train.py) ]; do sleep 1; done; x":                               Doubtful,
		"bash -c tail -f $(pwd)/train.py.log & python x.py":                                            Doubtful,
		"bash -c tail -f $(ls -t train.py*.log | head -1) | grep loss":                                 Doubtful,
		"bash -c quench run --teardown 'python train.py' -- python x.py; true":                         Doubtful,
		"bash -c ssh n1 'tail -f train.py.log'; true":                                                  Doubtful,
		"bash -c ssh n1 'tail -f log; python train.py'; true":                                          Claimed,
		"bash -c python $(git rev-parse --show-toplevel)/train.py; true":                               Claimed,
		"bash -c GPU=$(head -1 gpus) python train.py; true":                                            Claimed,
		"bash -c X=1 python train.py; tail log":                                                        Claimed,
		"bash -c loss=$(python train.py); tail log":                                                    Claimed,
		"bash -c python train.py (":                                                                    Claimed,
		"bash -c LOG=train.py.log; tail -F $LOG & python x.py":                                         Doubtful,
		"bash -c for f in train.py*.log; do tail -F $f & done; wait":                                   Doubtful,
		"bash -c [ -f train.py.log ] && python x.py":                                                   Doubtful,
		"bash -c [[ -f train.py.log ]] && python x.py":                                                 Doubtful,
		"bash -c echo \"loss: $(tail -1 train.py.log)\"; python x.py":                                  Doubtful,
		"bash -c while kill -0 $(pgrep -of train.py); do sleep 5; done; python x.py":                   Doubtful,
		"bash -c nohup quench run --follow train.py.log -- python x.py; true":                          Doubtful,
		"bash -c L=train.py.log; quench run --follow $L -- python x.py; true":                          Doubtful,
		"flock -w 5 lock quench run --follow train.py.log -- python x.py":                              Doubtful,
		"flock lock -c tail -f train.py.log":                                                           Doubtful,
		"bash -euo pipefail -c tail -F train.py.log | grep loss":                                       Doubtful,
		"bash -c eval 'tail -F train.py.log' && pwd":                                                   Doubtful,
		"sudo -u andy env A=1 nice -n 5 tail -f train.py.log":                                          Doubtful,
		"quench run -- bash -c tail -F train.py.log & python x.py":                                     Doubtful,
		"quench run -n train.py -- tail -f train.py.log":                                               Claimed,
		"quench run -- bash -c python train.py; true":                                                  Claimed,
		"quench run python train.py":                                                                   Claimed,
		"flock lock python train.py":                                                                   Claimed,
		"bash 01_train.py.sh true":                                                                     Claimed,
		"bash -u train.py.sh micro":                                                                    Claimed,
		"bash -c for s in 1 2; do echo \"$s: $(python train.py | tail -1)\"; done":                     Claimed,
		"bash -c for s in 1 2; do grep loss <(python train.py); done":                                  Claimed,
		"bash -c for e in train.py b.py; do python $e; done; grep acc train.py.log":                    Claimed,
		"bash -c a=(train.py b.py); for e in \"${a[@]}\"; do python -m ${e%.py}; done":                 Claimed,
		"bash -c for e in train.py b.py; do quench run -- python $e; done":                             Claimed,
		"bash -c export SCRIPT=train.py; ./launch; true":                                               Claimed,
		"bash -c a=train.py; " + strings.Repeat("a=$a$a; ", 200) + "python $a":                         Claimed,
		"bash -c ls train.py.d/*.yaml | xargs -n1 python x.py":                                         Claimed,
		"bash -c cat train.py.txt | sort | while read c; do $c; done":                                  Claimed,
		"bash -c for s in 1 2; do echo python train.py $s; done | bash":                                Claimed,
		"bash -c for c in $(ls train.py.d); do python x.py $c; done":                                   Claimed,
		"bash -c find train.py.d -exec python x.py {} +; true":                                         Claimed,
		"bash -c ls train.py*.log | xargs tail -F":                                                     Doubtful,
		"bash -c tail -F train.py.log | python plot.py":                                                Doubtful,
		"bash -c p=$(pgrep -of train.py); while ps -p $p; do sleep 1; done; python x.py":               Doubtful,
		"bash -c n=`grep -c saved train.py.log`; python x.py n=$n; true":                               Doubtful,
		"bash -c python x.py n=$(grep -c saved train.py.log); true":                                    Doubtful,
		"bash -c tail -F $(find . -name 'train.py*' | sort) & python x.py":                             Doubtful,
		"timeout --kill-after 10 1h tail -F train.py.log":                                              Doubtful,
		"quench run -n eval bash -c tail -F train.py.log & python x.py":                                Doubtful,
		"quench run -n env --follow train.py.log python x.py":                                          Doubtful,
		"bash -c " + strings.Repeat("echo train.py | ", 900) + "python":                                Claimed,
		"bash -c n=$(ps aux | grep train.py | wc -l); echo $n; python x.py":                            Doubtful,
		"bash -c p=$(timeout 5 /usr/bin/pgrep -f train.py); top -p $p; python x.py":                    Doubtful,
		"bash -c while read l; do notify $l; done < <(tail -F train.py.log)":                           Doubtful,
		"sh /usr/bin/zgrep train.py log.gz":                                                            Doubtful,
		"bash -c while read c; do python x.py $c; done < <(ls train.py.d)":                             Claimed,
		"bash -c echo train.py; while read c; do $c; done < train.py.txt":                              Claimed,
		"bash -c E=train.py; export E; ./one.sh; true":                                                 Claimed,
		"bash -c go() { python $E; }; E=train.py; go":                                                  Claimed,
		"bash -c for c in $(ls train.py.d | head -3); do python x.py $c; done":                         Claimed,
		"quench run -- ./test train.py":                                                                Claimed,
		"bash +e -c tail -F train.py.log":                                                              Doubtful,
		"bash -c python x.py; true # train.py":                                                         Claimed,
		"bash -c : ${E:=train.py}; for s in 1 2; do python $E; done":                                   Claimed,
		"quench run -d -n x tail -f train.py.log":                                                      Doubtful,
		"quench run -n watch python train.py":                                                          Claimed,
		"bash -c head -1 train.py.log | while read a; do echo $a; sleep 9; done":                       Doubtful,
		"bash -c tail -F all.log | grep train.py | tee mine":                                           Doubtful,
		"quench run --gpus 1 python x.py --average micro --log train.py":                               Claimed,
		"bash -c while tmux has-session -t train.py; do sleep 5; done; python x.py":                    Doubtful,
		"bash -c while pkill -0 -f train.py; do sleep 5; done; python x.py":                            Doubtful,
		"bash -c bash <<E\npython train.py\nE\ntrue":                                                   Claimed,
		"bash -c bash <<'E'\nwhile pgrep -f train.py; do sleep 5; done; python x.py\nE\ntrue":          Doubtful,
		"bash -c for s in 1 2; do quench --config c run -- python train.py; done":                      Claimed,
		"bash -c while true; do python x.py | tee -a train.py.log; sleep 2; done":                      Claimed,
		"bash -c timeout 1h bash <<E\nwhile pgrep -f train.py; do sleep 5; done; python x.py\nE\ntrue": Doubtful,
		"bash -c bash <<E\ncd train.py.d\ntail -f out.log\nE\ntrue":                                    Doubtful,
		"bash -c cd train.py.d && tail -F out.log | grep loss | tee losses":                            Doubtful,
		"git diff train.py": Doubtful,
		"vim.gtk3 train.py": Doubtful,
		"quench run --follow logs/train.py/* -- sleep 9":      Doubtful,
		"quench run --teardown=./plot-train.py.sh -- sleep 9": Doubtful,
	} {
		args := strings.Fields(command)
		if shell, script, scripted := strings.Cut(command, " -c "); scripted {
			args = append(strings.Fields(shell), "-c", script)
		}
		p := &job.Process{Comm: path.Base(args[0]), Args: args}
		if p.Comm == "quench" {
			p.Tag = ours.Tag().As(job.RoleSupervisor)
		}
		if got := (TextRule{Text: "train.py"}).Test(p); got.Standing != want || got.Why == job.Suspect {
			t.Errorf("%.200s: got %+v, want %v", command, got, want)
		}
	}
}

func TestAWrappedRunsTeardownOnlyMentionsTheString(t *testing.T) {
	args := []string{"timeout", "1h", "quench", "run", "--teardown", "rm -f train.py.lock", "--", "python", "x.py"}
	if got := (TextRule{Text: "train.py"}).Test(&job.Process{Comm: "timeout", Args: args}).Standing; got != Doubtful {
		t.Errorf("got %v", got)
	}
}

func TestAScriptsArgumentsReachAllOfItsCommands(t *testing.T) {
	args := []string{"bash", "-c", `for c in "$@"; do python $c; done; echo finished`, "_", "train.py"}
	if got := (TextRule{Text: "train.py"}).Test(&job.Process{Comm: "bash", Args: args}).Standing; got != Claimed {
		t.Errorf("got %v", got)
	}
}

func TestAShellThatMayOnlyMentionTheStringIsJudgedByWhatItRuns(t *testing.T) {
	for _, script := range []string{
		"f=train.py.log; tail -1 $f; f=x.py; python $f; true",
		"for f in train.py*.log; do tail -1 $f; done; for f in x.py; do python $f; done",
		"export LOG=train.py.log; tail -F $LOG & python x.py",
		"LOG=train.py.log; export LOG; tail -F $LOG & python x.py",
		"ls train.py.d > todo; for c in $(cat todo); do python x.py $c; done",
		"head -n 4 train.py.txt | while read c; do $c; done",
		"for c in $(ls cfg | grep train.py); do python $c; sleep 2; done",
		"while read c; do $c; sleep 2; done < <(grep train.py jobs)",
		"grep train.py jobs > todo; while read c; do $c; done < todo",
		"for i in 1 2; do echo python train.py $i; done > jobs; while read c; do $c; done < jobs",
		"printf -v c 'python train.py'; $c; true",
		"echo baseline for train.py > README; python x.py; true",
		"bash <<E\n# python train.py\npython x.py\nE\ntrue",
		"python x.py; tee -a notes <<E\nthe baseline of train.py\nE\ntrue",
		"cat <<E | bash\n# python train.py\npython x.py\nE\ntrue",
		"grep acc train.py.log | tee train.py.txt; python x.py; true",
		"tee -a notes <<< 'baseline for train.py'; python x.py; true",
		"python x.py; mail me <<E\nThe GPU is free for train.py.\nE\ntrue",
		"{ echo baseline is train.py; python x.py; } 2>&1 | gzip > log.gz",
		"#./train.py\npython x.py | tee log",
		"case $MODE in train.py) python fit.py;; *) python x.py;; esac; true",
		"python x.py; true # Compare this with train.py.",
	} {
		for running, want := range map[string]job.Exemption{"x.py": job.Suspect, "train.py": 0} {
			shell := &job.Process{ID: job.ID{PID: 10, Start: 1}, Comm: "bash", Args: []string{"bash", "-c", script}}
			child := &job.Process{ID: job.ID{PID: 11, Start: 2}, PPID: 10, Comm: "python", Args: []string{"python", running}}
			rule, _ := TextRule{Text: "train.py"}.Bind(job.NewSnapshot([]*job.Process{shell, child}), Context{})
			if got := rule.Test(shell); got.Why != want || (got.Standing == Claimed) != (running == "train.py") {
				t.Errorf("%s, running %s: got %+v", script, running, got)
			}
		}
	}
}

func TestACommandThatIsCommentedOutIsNoLabel(t *testing.T) {
	args := []string{"bash", "-c", "# python train.py\npython x.py | tee log"}
	if got := (TextRule{Text: "python train.py"}).Test(&job.Process{Comm: "bash", Args: args}); got.Why != job.Suspect {
		t.Errorf("got %+v", got)
	}
}

func TestAWatchIsSuspectOnlyIfItRunsTheJob(t *testing.T) {
	for command, want := range map[string]job.Exemption{
		"watch -n 2 python train.py":       job.Suspect,
		"watch -d -n2 ./train.py":          job.Suspect,
		"watch -n 2 tail train.py.log":     job.Bystander,
		"watch nvidia-smi | grep train.py": job.Bystander,
		"watch squeue -n train.py":         job.Bystander,
	} {
		got := TextRule{Text: "train.py"}.Test(&job.Process{Comm: "watch", Args: strings.Fields(command)})
		if got.Standing != Doubtful || got.Why != want {
			t.Errorf("%s: got %+v", command, got)
		}
	}
}

func TestAScreenClientOnlyMentionsItsSession(t *testing.T) {
	for _, args := range [][]string{{"screen", "-r", "train"}, {"screen", "-S", "s", "python", "train.py"}} {
		client := &job.Process{Comm: "screen", Args: args}
		if f := (TextRule{Text: "train"}).Test(client); f.Standing == Claimed {
			t.Errorf("%q is taken for the job", args)
		}
		if f := (TextRule{Text: "screen -"}).Test(client); f.Standing != Claimed {
			t.Errorf("%q is not taken by its own name", args)
		}
	}
}
