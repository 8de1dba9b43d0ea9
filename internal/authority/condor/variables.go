package condor

import (
	"cmp"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// This file reads what a job's variables and its ad say.

const (
	scratchVar     = "_CONDOR_SCRATCH_DIR"
	adVar          = "_CONDOR_JOB_AD"
	starterVar     = "CONDOR_STARTER_PID"
	slotVar        = "_CONDOR_SLOT"
	gpusVar        = job.GPUsVar
	ancestorPrefix = "_CONDOR_ANCESTOR_"
	// scheddJobVar is the id of a job that the schedd has started itself.
	scheddJobVar = "CONDOR_ID"
	// wrapperVar is where the shipped job wrapper keeps the GlobalJobId, which
	// would otherwise vanish with the scratch folder.
	wrapperVar = "QUENCH_CONDOR_JOB"
	// folderPrefix starts the name of a job's folder. Its starter's PID follows or, in the scheduler universe, its id.
	folderPrefix = "/dir_"
	maxAd        = 4 << 20
)

// ancestry reads the markers _CONDOR_ANCESTOR_<parent>=<child>:<time>:<n>.
func ancestry(p *job.Process) map[int]int {
	if _, marked := p.Env.After(ancestorPrefix); !marked {
		return nil
	}
	children := map[int]int{}
	for entry := range strings.SplitSeq(string(p.Env), "\x00") {
		if rest, ok := strings.CutPrefix(entry, ancestorPrefix); ok {
			parent, value, _ := strings.Cut(rest, "=")
			child, _, _ := strings.Cut(value, ":")
			children[number(parent)] = number(child)
		}
	}
	return children
}

func number(text string) int {
	n, _ := strconv.ParseUint(text, 10, 31)
	return int(n)
}

// scratchOf returns the job's folder, if p names it.
func scratchOf(p *job.Process) string {
	if ad := p.Env.Get(adVar); ad != "" {
		return path.Dir(ad)
	}
	return p.Env.Get(scratchVar)
}

// starterOf returns the PID of the starter that p's variables name, or 0.
func starterOf(p *job.Process) int {
	_, dir, _ := strings.Cut(scratchOf(p), folderPrefix)
	dir, _, _ = strings.Cut(dir, "/")
	return cmp.Or(number(p.Env.Get(starterVar)), number(dir))
}

// scheddJobOf returns the id of the job of the scheduler universe that p's variables name, or "".
// Every job that it submits may inherit its CONDOR_ID, but not its folder.
func scheddJobOf(p *job.Process) string {
	id := p.Env.Get(scheddJobVar)
	if !validID(id) || !strings.HasSuffix(scratchOf(p), folderPrefix+strings.Replace(id, ".", "_", 1)) {
		return ""
	}
	return id
}

// inRoot is a path as p sees it, which in a container is not as quench does.
func inRoot(p *job.Process, file string) string {
	folder := "/proc/" + strconv.Itoa(p.PID)
	if p.State == 'Z' { // Its main thread has exited, and has no root any more.
		threads, _ := filepath.Glob(folder + "/task/*") // The pattern is valid.
		if i := slices.IndexFunc(threads, func(t string) bool { return path.Base(t) != path.Base(folder) }); i >= 0 {
			folder = threads[i]
		}
	}
	return folder + "/root" + file
}

func (c *Condor) readAd(p *job.Process, s *slot) {
	data, err := authority.ReadAs(c.machine, p, func() ([]byte, error) {
		file := inRoot(p, cmp.Or(p.Env.Get(adVar), s.scratch+"/.job.ad"))
		data, _, err := records.Files{}.Read(file, maxAd)
		return data, err
	})
	ad := map[string]string{}
	for line := range strings.Lines(string(data)) {
		key, value, _ := strings.Cut(line, "=")
		ad[strings.ToLower(strings.TrimSpace(key))] = strings.Trim(strings.TrimSpace(value), `"`)
	}
	if err == nil && authority.IsNumber(ad["clusterid"]) && authority.IsNumber(ad["procid"]) {
		s.id = ad["clusterid"] + "." + ad["procid"]
		s.globalID = ad["globaljobid"]
		s.began = number(ad["jobcurrentstartdate"])
	}
}

func (s *slot) setGlobalID(global string) {
	if parts := strings.Split(global, "#"); len(parts) == 3 && validID(parts[1]) {
		s.id = parts[1]
		s.globalID = global
	}
}

func validID(id string) bool {
	cluster, proc, hasProc := strings.Cut(id, ".")
	return authority.IsNumber(cluster) && (!hasProc || authority.IsNumber(proc))
}

// schedd is the name of the job's own schedd, or "" for the local one. It comes
// from a file that the job can write, so it must be a name and not an address.
func (s slot) schedd() string {
	name, _, _ := strings.Cut(s.globalID, "#")
	if strings.HasPrefix(name, "-") || job.CheckName(strings.ReplaceAll(name, "@", "")) != nil {
		return ""
	}
	return name
}
