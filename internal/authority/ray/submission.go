package ray

import (
	"encoding/json"
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// submissionOf recognises what a submitted job's entry point has started.
func submissionOf(p *job.Process, raylets []*job.Process) (found job.Recognition, ok bool) {
	if p.Env.Get(attribute.RaySubmittedVar) == "" {
		return found, false
	}
	id, session := submissionInLog(p)
	evidence := job.ByLogFile
	if id == "" {
		id, session = submissionInVariables(p, raylets)
		evidence = job.ByMarker
	}
	found = authority.Recognised(Kind, id, evidence)
	found.Scope = session
	return found, id != "" && strings.HasPrefix(session, sessionPrefix)
}

// submissionInLog reads logs/job-driver-<submission id>.log, which is the output unless that is redirected.
func submissionInLog(p *job.Process) (id, session string) {
	for _, file := range []string{p.Stdout, p.Stderr} {
		name, prefixed := strings.CutPrefix(path.Base(strings.TrimSuffix(file, " (deleted)")), "job-driver-")
		if id, ok := strings.CutSuffix(name, ".log"); prefixed && ok {
			return id, path.Base(path.Dir(path.Dir(file)))
		}
	}
	return "", ""
}

// submissionInVariables takes the session from the one cluster that can have started p. A cluster
// that an entry point has started passes the variable on to its own services and workers.
func submissionInVariables(p *job.Process, raylets []*job.Process) (id, session string) {
	var config struct {
		Metadata struct {
			Submission string `json:"job_submission_id"`
		} `json:"metadata"`
	}
	// A script may have changed the address to one that names no cluster.
	address := p.Env.Get("RAY_ADDRESS")
	var sessions []string
	for _, raylet := range raylets {
		atAddress := slices.Contains([]string{"", "auto", flagOf(raylet, "--gcs-address")}, address)
		if atAddress && raylet.UID == p.UID && raylet.Start <= p.Start {
			sessions = job.Union(sessions, []string{flagOf(raylet, "--session-name")})
		}
	}
	ofInnerCluster := p.Env.Get(attribute.RayletVar) != "" || ofCluster(p)
	if len(sessions) != 1 || ofInnerCluster || json.Unmarshal([]byte(p.Env.Get(attribute.RaySubmittedVar)), &config) != nil {
		return "", ""
	}
	return config.Metadata.Submission, sessions[0]
}

// watchesSupervisor reports whether p is of the loop that Ray starts beside an entry point. That ends
// the entry point once its supervisor has died, and so outlives both by up to a second.
func watchesSupervisor(p *job.Process) bool {
	return p.Command() == "sleep 1" || strings.HasPrefix(p.Command(), "/bin/sh -c while kill -s 0 ")
}
