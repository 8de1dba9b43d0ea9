package job

import "time"

// Transport is how other nodes are reached. Empty means ssh, and srun where
// that is refused inside a Slurm allocation.
type Transport string

// The transports.
const (
	ViaSSH  Transport = "ssh"
	ViaSrun Transport = "srun"
)

// Nodes are the other machines that a command covers, and how to reach them.
type Nodes struct {
	Hosts          []string      `json:"hosts"`
	Via            Transport     `json:"via,omitempty"`
	SlurmJob       string        `json:"slurm_job,omitempty"`
	Fanout         int           `json:"fanout"`
	ConnectTimeout time.Duration `json:"connect_timeout_ns"`
	// SlurmJobs take the place of SlurmJob for some hosts.
	SlurmJobs map[string]string `json:"-"`
	// FromFile means that the user has chosen the hosts.
	FromFile bool `json:"-"`
}

// NodeResult is the part of a receipt that concerns one node.
type NodeResult struct {
	Host    string  `json:"host"`
	Local   bool    `json:"local"`
	Outcome Outcome `json:"outcome"`
	// Error is why the node could not be asked, and Code the transport's exit code.
	Error string `json:"error,omitempty"`
	Code  int    `json:"exit_code,omitempty"`
}
