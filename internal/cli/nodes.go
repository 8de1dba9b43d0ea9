package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

// nodeFlags widen a command to other nodes.
type nodeFlags struct {
	flags         *pflag.FlagSet
	all           bool
	hostfile, via string
	fanout        int
	connect       config.Duration
	// jobs and recent are as in engine.NodeOptions.
	jobs   []string
	recent bool
}

func (n *nodeFlags) add(flags *pflag.FlagSet) {
	n.flags = flags
	n.connect.Duration = 10 * time.Second
	flags.BoolVar(&n.all, "all-nodes", false, "also on every other node of this scheduler's allocation")
	flags.StringVar(&n.hostfile, "hostfile", "", "also on every node in this `file`")
	flags.StringVar(&n.via, "via", "", "reach nodes by `ssh or srun` (default: ssh, and srun where that is refused)")
	flags.IntVar(&n.fanout, "fanout", 16, "how many connections to set up at once")
	flags.Var(&n.connect, "connect-timeout", "how long a node may stay silent")
}

func (n *nodeFlags) wanted() bool { return n.all || n.flags.Changed("hostfile") }

func (n *nodeFlags) options() (o engine.NodeOptions, err error) {
	nodes := job.Nodes{Via: job.Transport(n.via), Fanout: n.fanout, ConnectTimeout: n.connect.Duration}
	o = engine.NodeOptions{Hostfile: n.hostfile, Jobs: n.jobs, Recent: n.recent, Nodes: nodes}
	switch {
	case n.flags.Changed("hostfile") && n.hostfile == "":
		err = errors.New("--hostfile is empty; is its variable set?")
	case !slices.Contains([]job.Transport{"", job.ViaSSH, job.ViaSrun}, o.Via):
		err = fmt.Errorf("--via %q is neither ssh nor srun", n.via)
	case n.fanout < 1 || n.fanout > fleet.MaxHosts || n.connect.Duration == 0:
		err = errors.New("--fanout and --connect-timeout must be above 0")
	default:
		return o, nil
	}
	return o, job.Usage(err)
}

// openFleet is open, and also finds the other nodes if they were asked for.
func (a *app) openFleet(n nodeFlags) (*engine.Engine, *job.Nodes, error) {
	o, err := n.options()
	if err != nil {
		return nil, nil, err
	}
	e, err := a.open()
	if err != nil || !n.wanted() {
		return e, nil, err
	}
	nodes, err := e.Nodes(a.ctx, o)
	return e, nodes, err
}

// ownNodes returns the other nodes that a scheduler has given to the jobs that were named, or nil.
func (a *app) ownNodes(e *engine.Engine, n nodeFlags) (*job.Nodes, error) {
	o, err := n.options()
	if err != nil {
		return nil, err
	}
	return e.OwnNodes(a.ctx, o)
}

// asNodesArrive returns what prints each node's receipt, or nil for JSON.
func (a *app) asNodesArrive(asJSON bool, body func(job.Receipt)) func(job.NodeResult, job.Receipt) {
	if asJSON {
		return nil
	}
	return func(node job.NodeResult, r job.Receipt) {
		a.console.Flush()
		if report.Node(a.page(), node) {
			body(r)
		}
		_ = a.out.Flush() // a failure is reported by the last flush
	}
}

// listing is a report that can be gathered from many nodes.
type listing[T any] interface {
	texter
	// AdviseOn makes the commands that another node's report suggests run there.
	AdviseOn(host string)
	// With adds one node's report, which is empty if that node failed.
	With(other T, node job.NodeResult) T
	// Failed reports whether the command should exit with 1.
	Failed() bool
}

// gather runs a command that only looks: here, and on other nodes if there are any.
func gather[T listing[T]](
	a *app, n nodeFlags, request fleet.Request, asJSON bool, look func(*engine.Engine) (T, error),
) error {
	e, nodes, err := a.openFleet(n)
	if err != nil {
		return err
	}
	var all T
	if nodes == nil {
		all, err = look(e)
		if err != nil {
			return err
		}
	} else {
		request.DriverTimeout = a.driverTimeout.Duration
		seen := map[job.Place]bool{}
		local := func() fleet.Reply { return reply(e, look) }
		round := fleet.Round{Nodes: *nodes, Request: request, Local: local, Steering: a.steering()}
		a.owners.Fleet.Ask(round, func(node job.NodeResult, answer fleet.Reply) {
			var one T
			if node.Error == "" {
				if seen[answer.Place] {
					return // This is another name for a node that has answered.
				}
				seen[answer.Place] = true
				if err := json.Unmarshal(answer.Report, &one); err != nil {
					node.Error = err.Error()
				} else if !node.Local {
					one.AdviseOn(node.Host)
				}
			}
			all = all.With(one, node)
			if arrived := a.asNodesArrive(asJSON, func(job.Receipt) { one.Text(a.page()) }); arrived != nil {
				arrived(node, job.Receipt{})
			}
		})
	}
	if all.Failed() {
		a.code = exitFailed
	}
	if nodes != nil && !asJSON {
		return nil
	}
	return show(a, asJSON, all)
}

func reply[T any](e *engine.Engine, look func(*engine.Engine) (T, error)) fleet.Reply {
	r := fleet.Reply{Place: e.Host.Place}
	result, err := look(e)
	if err == nil {
		r.Report, err = json.Marshal(result)
	}
	if err != nil {
		r.Error = err.Error()
	}
	return r
}

// node is the main function of a quench that another has started on this node.
func (a *app) node() int {
	outliveTerminal()
	err := fleet.Serve(os.Stdin, os.Stdout, func(data []byte, begun func()) []byte {
		answer, _ := json.Marshal(a.serveNode(data, begun)) // it holds only plain values
		return answer
	})
	if err != nil {
		a.console.Warn(err)
		return exitFailed
	}
	return 0
}

func (a *app) serveNode(data []byte, begun func()) fleet.Reply {
	request, err := fleet.ParseRequest(data)
	if err != nil {
		return fleet.Reply{Error: err.Error()}
	}
	if request.Cancel == nil || len(request.Cancel.Jobs) == 0 { // No scheduler is about to be told.
		begun()
	}
	a.configPath = os.Getenv("QUENCH_CONFIG")
	a.driverTimeout.Duration = request.DriverTimeout
	if err := a.loadConfig(); err != nil {
		return fleet.Reply{Error: err.Error()}
	}
	e, err := a.engine(&request.Authorities, request.User())
	if err != nil {
		return fleet.Reply{Error: err.Error()}
	}
	if request.From == e.Host.Place {
		e.Host.Asking = request.Caller
	}
	switch {
	case request.Cancel != nil || request.Sweep != nil:
		return e.Answer(a.ctx, request, job.Steering{Selected: begun})
	case request.List != nil:
		return reply(e, a.listJobs(*request.List))
	case request.Doctor:
		return reply(e, a.checkHealth(request.Strays))
	case request.GPUs:
		return reply(e, a.listGPUs)
	}
	return fleet.Reply{Error: "the request is empty"}
}
