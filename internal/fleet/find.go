package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Known is what schedulers have said about the nodes that a command covers.
type Known struct {
	Hosts []string
	// Complete means that those are all that is wanted.
	Complete bool
	// Allocation, if set, is the Slurm job in which srun is to reach them, instead of the caller's own.
	Allocation string
	// Allocations are for the hosts that have their own, as those of an array's tasks do.
	Allocations map[string]string
}

// Find returns nodes with its hosts filled in: those that are known, and those of
// the hostfile or of the caller's allocation.
func (c *Client) Find(nodes job.Nodes, hostfile string, known Known) (*job.Nodes, error) {
	d, hosts := c.Discovery(), known.Hosts
	if len(hosts) > 0 {
		d.Warn = func(error) {} // This node is not the only one after all.
	}
	if !known.Complete {
		more, err := d.Nodes(hostfile)
		if err != nil && hostfile != "" && !errors.Is(err, ErrNoNodes) {
			return nil, job.Usage(err)
		}
		if err != nil {
			return nil, err
		}
		hosts = append(hosts, more...)
	}
	nodes.Hosts = d.Remote(hosts)
	nodes.SlurmJob = cmp.Or(known.Allocation, c.Host.Getenv("SLURM_JOB_ID"), c.Host.Getenv("SLURM_JOBID"))
	nodes.SlurmJobs = known.Allocations
	nodes.FromFile = hostfile != ""
	if nodes.Via == job.ViaSrun && nodes.SlurmJob == "" {
		err := errors.New("--via srun works only inside a Slurm allocation, and SLURM_JOB_ID is not set")
		return nil, job.Usage(err)
	}
	if i := slices.IndexFunc(nodes.Hosts, needsSSH); i >= 0 && nodes.Via == job.ViaSrun {
		return nil, job.Usage(fmt.Errorf("srun cannot use the user or port of %s; use --via ssh", nodes.Hosts[i]))
	}
	return &nodes, nil
}
