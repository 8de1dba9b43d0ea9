package job

import (
	"strings"
	"testing"
)

func TestTheScriptThatAnInterpreterRuns(t *testing.T) {
	for command, want := range map[string]string{
		"python3.12 -u train.py -c x":                 "train.py",
		"python -uW ignore train.py":                  "train.py",
		"python -Wignore::Deprecation train.py":       "train.py",
		"python -X importtime -m pkg.train":           "pkg.train",
		"python -Bum pkg.train":                       "pkg.train",
		"python -mpkg.train data":                     "pkg.train",
		"python -uc pass train.py":                    "",
		"bash -euo pipefail job.sh":                   "job.sh",
		"bash -oe pipefail +O extglob job.sh":         "job.sh",
		"bash --login -- job.sh":                      "job.sh",
		"bash --init-file editor.sh":                  "",
		"bash -lc ./job.sh":                           "",
		"bash -oc pipefail ./job.sh":                  "",
		"bash -s job.sh":                              "",
		"julia --project=. -t 4 -O3 train.jl":         "train.jl",
		"julia --threads auto train.jl":               "train.jl",
		"perl -Mstrict -MData::Dumper -I x a.pl":      "a.pl",
		"perl -ne print a.pl":                         "",
		"node -r dotenv/config serve.js":              "serve.js",
		"ruby -W:no-deprecated -r json serve.rb":      "serve.rb",
		"Rscript --vanilla fit.R":                     "fit.R",
		"R --no-echo --file=fit.R --args --file=data": "fit.R",
		"R -f fit.R --restore":                        "fit.R",
		"R CMD build":                                 "",
		"python3.13t train.py":                        "train.py",
		"python3-config train.py":                     "",
		"vim train.py":                                "",
	} {
		if got := (&Process{Args: strings.Fields(command)}).Script(); got != want {
			t.Errorf("%s: got %q, want %q", command, got, want)
		}
	}
}

func TestIPythonRunsItsScript(t *testing.T) {
	p := &Process{Args: strings.Fields("python3 /bin/ipython --pdb --colors nocolor train.py -- plot.py")}
	if !p.Runs("ipython") || !p.Runs("train.py") || p.Runs("plot.py") {
		t.Errorf("its scripts are %q and %q", p.Script(), p.ipythonsScript(p.Script()))
	}
}
