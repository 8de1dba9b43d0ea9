package slurm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// record is what squeue says of one job, by the names of its columns.
type record map[string]string

// hostKey is where a record has this machine's host name, which is no column.
const hostKey = "(host)"

func recordColumns() []string {
	return []string{
		"JobID", "State", "StartTime", "EndTime", "UserID", "RestartCnt", "NodeList", "Cluster", "ArrayJobID",
		"ArrayTaskID", "BatchFlag", "UserName", "WorkDir", "STDOUT", "STDERR", "Name", "SubmitTime",
	}
}

// Stints implements job.Historian. The controller remembers an ended job for MinJobAge, five minutes by default.
func (s *Slurm) Stints(ctx context.Context, id string, uids []int) ([]job.Stint, error) {
	filter := "--jobs=" + id
	var users []string
	if id == "" {
		for _, uid := range uids {
			users = append(users, strconv.Itoa(uid))
		}
		filter = "--user=" + strings.Join(users, ",")
	} else if err := checkID(id); err != nil {
		return nil, err
	}
	records, err := s.records(ctx, filter)
	// squeue cannot choose by a user who has no account on this node, though the controller may know them.
	if errors.Is(err, errUnknownUser) {
		records, err = s.records(ctx)
		records = slices.DeleteFunc(records, func(r record) bool { return !slices.Contains(users, r["UserID"]) })
	}
	if slices.ContainsFunc(records, record.isFolded) {
		records, err = s.unfold(ctx, records)
	}
	stints := stintsOf(records, time.Now())
	if own, inEpilog := epilogsStint(os.Getenv); inEpilog && own.ID == id {
		stints = withEpilogs(stints, own)
	}
	if len(stints) > 0 { // An epilog may have been told enough.
		return stints, nil
	}
	return nil, err
}

// records returns what squeue says of the jobs that these flags choose.
func (s *Slurm) records(ctx context.Context, flags ...string) ([]record, error) {
	// A job's name and paths may contain any character, but their user cannot guess this one's text.
	separator := "|" + rand.Text() + "|"
	columns := "--Format=" + strings.Join(recordColumns(), ":"+separator+",") + ":" + separator
	out, err := s.squeue(ctx, append(flags, columns)...)
	if err != nil {
		return nil, err
	}
	host, _ := os.Hostname() // It cannot fail on Linux.
	return parseRecords(out, separator, host)
}

// NodeNames implements job.NodeNamer. An epilog is told the name.
func (s *Slurm) NodeNames(ctx context.Context) []string {
	if name := os.Getenv(nodeVar); name != "" {
		return []string{name}
	}
	return s.aliases(ctx)
}

// aliases returns the names that Slurm's configuration gives to this host.
func (s *Slurm) aliases(ctx context.Context) []string {
	if known := s.nodeNames.Load(); known != nil {
		return *known
	}
	result, err := s.run(ctx, "scontrol", "show", "aliases")
	if err != nil {
		return nil
	}
	names := strings.Fields(string(result.Stdout))
	s.nodeNames.Store(&names)
	return names
}

func parseRecords(text, separator, host string) (records []record, err error) {
	columns := recordColumns()
	cells := strings.Split(text, separator)
	if len(cells)%len(columns) != 1 || strings.TrimSpace(cells[len(cells)-1]) != "" {
		return nil, fmt.Errorf("squeue printed %.100q, which is no list of jobs", text)
	}
	for row := range slices.Chunk(cells[:len(cells)-1], len(columns)) {
		r := record{hostKey: host}
		for i, column := range columns {
			r[column] = strings.TrimSpace(row[i])
		}
		records = append(records, r)
	}
	return records, nil
}

func stintsOf(records []record, now time.Time) (stints []job.Stint) {
	for _, r := range records {
		stint, ran := r.stint(now)
		if ran {
			stints = append(stints, stint)
		}
		if earlier := r.earlierStint(stint, now); len(earlier.Outputs) > 0 {
			stints = append(stints, earlier)
		}
	}
	return stints
}

// stint describes the job's latest attempt, if it has had one.
func (r record) stint(now time.Time) (job.Stint, bool) {
	uid, err := strconv.Atoi(r["UserID"])
	s := job.Stint{ID: r["JobID"], UID: uid, From: past(r["StartTime"], now), Nodes: r["NodeList"]}
	s.Env = r.labels(r["RestartCnt"])
	answer := verdictOf(r["State"])
	s.Closing = answer.Closing
	if answer.Verdict == job.Ended && !answer.Closing {
		s.To = past(r["EndTime"], now)
	}
	if r["BatchFlag"] != "0" { // Any other job writes to its srun.
		s.Outputs = job.Union(nil, []string{r.pattern(r["STDOUT"]), r.pattern(r["STDERR"])})
	}
	if err != nil || !ValidID(s.ID) {
		return job.Stint{}, false
	}
	// A job that is cancelled in the queue is given that moment as its start and its end.
	neverRan := s.Nodes == "" && s.From.Equal(s.To)
	return s, !s.From.IsZero() && !neverRan
}

// earlierStint describes the attempts of a requeued job before its latest. A requeue resets all of a job's times,
// so it has only the output files whose names have the job's number, and can be no other job's.
func (r record) earlierStint(latest job.Stint, now time.Time) job.Stint {
	restarts, _ := strconv.Atoi(r["RestartCnt"]) // Unreadable counts as none.
	s := job.Stint{ID: latest.ID, UID: latest.UID, From: time.Unix(0, 0), To: past(r["SubmitTime"], now), Earlier: true}
	// While the epilog of an attempt runs, only the start has been reset.
	if latest.From.After(s.To) {
		s.To = latest.From
	}
	if restarts <= 0 || s.To.IsZero() {
		return job.Stint{}
	}
	s.Env = r.labels(strconv.Itoa(restarts - 1))
	for _, name := range []string{r["STDOUT"], r["STDERR"]} {
		if len(latest.Outputs) > 0 && r.isNumbered(name) {
			s.Outputs = job.Union(s.Outputs, []string{r.pattern(name)})
		}
	}
	return s
}

// isNumbered reports whether Slurm makes the name of an output file from the job's number.
func (r record) isNumbered(name string) bool {
	letters := ""
	for _, parts := range placeholder().FindAllStringSubmatch(name, -1) {
		letters += parts[2]
	}
	ofTask := strings.Contains(letters, "A") && (strings.Contains(letters, "a") || !r.inArray())
	return r.isDefault(name) || strings.ContainsAny(letters, "jJ") || ofTask
}

func (r record) inArray() bool { return ValidID(r["ArrayTaskID"]) || r["ArrayTaskID"] == "0" }

// isDefault reports whether a job has named no file. squeue may make up a name then, and is wrong about an array's task.
func (r record) isDefault(name string) bool {
	return name == "" || name == "(null)" || path.Clean(name) == path.Join(r["WorkDir"], "slurm-"+r["JobID"]+".out")
}

func (r record) labels(restarts string) job.Environ {
	return job.Environ(strings.Join([]string{
		idVar + "=" + r["JobID"], nodeVar + "=" + unknownNode, clusterVar + "=" + r["Cluster"],
		restartVar + "=" + restarts, userVar + "=" + r["UserID"], "",
	}, "\x00"))
}

// unknownNode stands for this node's name, in the labels of a job that is known from the controller alone.
const unknownNode = "(this node)"

// placeholder matches what Slurm replaces in the name of an output file, such as %j and %4a.
var placeholder = pattern.Lazy(`%(\d*)(.)`)

// pattern turns the name of an output file into a pattern for path.Match.
func (r record) pattern(name string) string {
	inArray := r.inArray()
	if r.isDefault(name) {
		name = "slurm-%j.out"
		if inArray {
			name = "slurm-%A_%a.out"
		}
	}
	numbers := map[string]string{
		"j": r["JobID"], "J": r["JobID"], "A": r["JobID"], "n": "0", "t": "0", "a": "4294967294",
	}
	if inArray {
		numbers["A"] = r["ArrayJobID"]
		numbers["a"] = r["ArrayTaskID"]
	}
	shortHost, _, _ := strings.Cut(r[hostKey], ".")
	texts := map[string]string{
		"%": "%", "s": "batch", "u": authority.Literal(r["UserName"]), "x": authority.Literal(r["Name"]),
		"N": authority.Literal(shortHost),
	}
	expanded := placeholder().ReplaceAllStringFunc(authority.Literal(name), func(found string) string {
		parts := placeholder().FindStringSubmatch(found)
		if number, numeric := numbers[parts[2]]; numeric {
			const maxWidth = 10
			width, _ := strconv.Atoi(parts[1]) // No width is none.
			return strings.Repeat("0", max(0, min(width, maxWidth)-len(number))) + number
		}
		return cmp.Or(texts[parts[2]], found)
	})
	if path.IsAbs(name) {
		return path.Clean(expanded)
	}
	return path.Join(authority.Literal(r["WorkDir"]), expanded)
}

// epilogsStint describes the job whose epilog this is. Only the epilog is told which GPUs that job had here.
func epilogsStint(getenv func(string) string) (job.Stint, bool) {
	uid, err := strconv.Atoi(getenv(userVar))
	s := job.Stint{ID: getenv(idVar), UID: uid, From: past(getenv("SLURM_JOB_START_TIME"), time.Now())}
	// Where Slurm hands out no GPUs, a job may use any.
	if gpus := cmp.Or(getenv(gpusVar), getenv("SLURM_JOB_GPUS")); gpus != "" {
		s.Env = job.Environ(gpusVar + "=" + gpus + "\x00")
	}
	return s, err == nil
}

// withEpilogs adds what the epilog knows to the controller's word. It leaves out an array's other tasks.
func withEpilogs(stints []job.Stint, own job.Stint) []job.Stint {
	if i := slices.IndexFunc(stints, func(s job.Stint) bool { return s.ID == own.ID && !s.Earlier }); i >= 0 {
		own.From = cmp.Or(own.From, stints[i].From)
		own.Outputs = stints[i].Outputs
		own.Env += stints[i].Env
	}
	if own.From.IsZero() {
		return nil
	}
	return []job.Stint{own}
}
