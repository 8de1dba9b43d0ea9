package condor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// The values of JobStatus.
const (
	idle = iota + 1
	running
	removed
	completed
	held
	transferring
	suspended
)

// The universes whose jobs run on their schedd's machine.
const schedulerUniverse, localUniverse = 7, 12

// parallelUniverse is that of a cluster which runs as one job, on several slots.
const parallelUniverse = 11

// ad is a job as its schedd has it.
type ad struct {
	Cluster    int    `json:"ClusterId"`
	Proc       int    `json:"ProcId"`
	Status     int    `json:"JobStatus"`
	GlobalID   string `json:"GlobalJobId"`
	Entered    int64  `json:"EnteredCurrentStatus"`
	Started    int    `json:"JobCurrentStartDate"`
	RemoteHost string `json:"RemoteHost"`
	// AllHosts lists the slots of a parallel job, of which RemoteHost has only the first.
	AllHosts string `json:"RemoteHosts"`
	Universe int    `json:"JobUniverse"`
	Owner    string `json:"Owner"`
	// DAG is the cluster of the DAGMan that has submitted it, or 0.
	DAG int `json:"DAGManJobId"`
	// One of these names the job that does the work of a routed job, or of one in the grid universe.
	RoutedTo string `json:"RoutedToJobId"`
	GridID   string `json:"GridJobId"`
	// The rest is asked for only of jobs that have to be told by their marks.
	LastHost string `json:"LastRemoteHost"`
	Folder   string `json:"Iwd"`
	Out      string `json:"Out"`
	Err      string `json:"Err"`
	GPUs     string `json:"AssignedGPUs"`
	// These tell when it left its node.
	Vacated    int64   `json:"LastVacateTime"`
	Completed  int64   `json:"CompletionDate"`
	Duration   float64 `json:"JobDuration"`
	Ran        float64 `json:"LastRemoteWallClockTime"`
	Reconnects int     `json:"NumJobReconnects"`
}

const (
	attributes = "ClusterId,ProcId,JobStatus,GlobalJobId,EnteredCurrentStatus,JobCurrentStartDate,RemoteHost," +
		"RemoteHosts,JobUniverse,Owner,DAGManJobId,RoutedToJobId,GridJobId"
	moreAttributes = attributes + ",LastRemoteHost,Iwd,Out,Err,AssignedGPUs," +
		"LastVacateTime,CompletionDate,JobDuration,LastRemoteWallClockTime,NumJobReconnects"
)

func (a ad) id() string { return fmt.Sprintf("%d.%d", a.Cluster, a.Proc) }

// occupies reports whether the job is meant to have processes.
func (a ad) occupies() bool {
	return a.Status == running || a.Status == transferring || a.Status == suspended
}

// isProxy reports whether another job may still be doing this one's work.
func (a ad) isProxy() bool { return a.RoutedTo+a.GridID != "" && a.Status != completed }

// slots are where the job runs or ran last, as in slot1_2@node.
func (a ad) slots() []string { return slotsIn(cmp.Or(a.AllHosts, a.RemoteHost, a.LastHost)) }

// slotsIn splits a list that has commas or spaces between its slots.
func slotsIn(list string) []string { return strings.Fields(strings.ReplaceAll(list, ",", " ")) }

// nodes are the machines on which the job has a slot now.
func (a ad) nodes() (hosts []string) {
	slots := a.RemoteHost
	if a.Universe == parallelUniverse && (a.occupies() || a.Status == removed) {
		slots += "," + a.AllHosts
	}
	for _, name := range slotsIn(slots) {
		hosts = job.Union(hosts, []string{hostOf(name)})
	}
	return hosts
}

// hostOf drops the slot from slot1_2@node, and the user from a personal schedd's name.
func hostOf(name string) string { return name[strings.LastIndexByte(name, '@')+1:] }

// unresolved reports whether a tool has refused a schedd's name, as they do where the host's name has no dot.
func unresolved(err error) bool {
	return err != nil && strings.Contains(strings.ToLower(err.Error()), "unknown host")
}

func byName(schedd string) string { return "Name==" + strconv.Quote(schedd) }

// queue returns the jobs of these ids' clusters. The schedd "" is the local one.
func (c *Condor) queue(ctx context.Context, schedd string, ids []string) ([]ad, error) {
	return c.queueBy(ctx, schedd, "ClusterId", ids)
}

// queueBy returns the jobs in which an attribute is the cluster of one of these ids.
func (c *Condor) queueBy(ctx context.Context, schedd, attribute string, ids []string) ([]ad, error) {
	var clusters []string
	for _, id := range ids {
		cluster, _, _ := strings.Cut(id, ".")
		clusters = job.Union(clusters, []string{cluster})
	}
	query := []string{
		"-allusers", "-json", "-attributes", attributes,
		"-constraint", "member(" + attribute + ", {" + strings.Join(clusters, ",") + "})",
	}
	if schedd == "" {
		return c.ads(ctx, "condor_q", query...)
	}
	ads, err := c.ads(ctx, "condor_q", slices.Concat([]string{"-name", schedd}, query)...)
	if unresolved(err) {
		throughCollector := []string{"-global", "-schedd-constraint", byName(schedd)}
		return c.ads(ctx, "condor_q", slices.Concat(throughCollector, query)...)
	}
	return ads, err
}

// ads runs a tool that lists jobs.
func (c *Condor) ads(ctx context.Context, tool string, args ...string) ([]ad, error) {
	result, err := c.runner.Run(ctx, child.Command{Args: append([]string{tool}, args...)})
	if err = cmp.Or(err, result.Err(tool)); err != nil {
		return nil, err
	}
	// No match is no output at all, even with -json.
	said := bytes.TrimSpace(aboutConfiguration().ReplaceAll(result.Stderr, nil))
	if len(bytes.TrimSpace(result.Stdout)) == 0 && len(said) > 0 {
		return nil, fmt.Errorf("%s: %.200s", tool, said)
	}
	return parseAds(tool, result.Stdout)
}

// aboutConfiguration is what every tool prints if a pool's configuration has a warning, or still lists GSI.
var aboutConfiguration = pattern.Lazy(`Config\w* (\w+ )?Warning .*|WARNING: GSI authentication is enabled.*(\nFor details.*)?`)

// errNoSchedd is also how `condor_q -global` answers when no schedd has any job.
var errNoSchedd = errors.New("the collector lists no such schedd")

// parseAds reads one list of jobs for each schedd that has answered.
func parseAds(tool string, out []byte) (all []ad, err error) {
	if bytes.HasPrefix(bytes.TrimSpace(out), []byte("All queues are empty")) {
		return nil, fmt.Errorf("%s: %w", tool, errNoSchedd)
	}
	for lists := json.NewDecoder(bytes.NewReader(out)); lists.More(); {
		var ads []ad
		if err := lists.Decode(&ads); err != nil {
			return nil, fmt.Errorf("%s's answer is damaged: %w", tool, err)
		}
		all = append(all, ads...)
	}
	return all, nil
}

// remove is condor_rm.
func (c *Condor) remove(ctx context.Context, schedd, id string) error {
	run := func(args ...string) error {
		_, err := c.runner.Output(ctx, child.Command{Args: slices.Concat([]string{"condor_rm"}, args, []string{id})})
		return err
	}
	if schedd == "" {
		return run()
	}
	if err := run("-name", schedd); !unresolved(err) {
		return err
	}
	lookUp := []string{"condor_status", "-schedd", "-constraint", byName(schedd), "-af", "MyAddress"}
	out, err := c.runner.Output(ctx, child.Command{Args: lookUp})
	if addresses := strings.Fields(string(out)); err == nil && len(addresses) == 1 {
		return run("-addr", addresses[0])
	}
	return cmp.Or(err, fmt.Errorf("the collector does not list one schedd named %s", schedd))
}
