package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

const schedulerLimit = 20 * time.Second

// ErrNoNodes means that a source of nodes was found, but it listed none.
var ErrNoNodes = errors.New("no worker nodes discovered")

// Discovery finds the nodes of the caller's allocation.
type Discovery struct {
	Runner *child.Runner
	// Host and User are the caller's.
	Host, User string
	Warn       func(error)
}

// Nodes returns the nodes from the first source that has any: the hostfile;
// PBS_NODEFILE or HOSTFILE; PBS's spool; qstat; Slurm; LSF; Grid Engine; this host alone.
func (d Discovery) Nodes(hostfile string) ([]string, error) {
	if hostfile != "" {
		hosts, err := d.read(hostfile)
		if errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("%w; --hostfile takes a file with a host on each line", err)
		}
		return orNoNodes(hosts, err)
	}
	paths := []string{os.Getenv("PBS_NODEFILE"), os.Getenv("HOSTFILE")}
	if id := os.Getenv("PBS_JOBID"); id != "" {
		paths = append(paths, filepath.Join("/var/spool/pbs/aux", id), filepath.Join("/var/spool/PBS/aux", id))
	}
	for _, path := range paths {
		// PBS keeps the file on the job's first node only.
		if hosts, err := d.read(path); !errors.Is(err, fs.ErrNotExist) {
			return orNoNodes(hosts, err)
		}
	}
	for _, source := range []func() ([]string, error){d.fromQstat, d.fromSlurm, d.fromLSF, d.fromGridEngine} {
		if hosts, err := source(); len(hosts) > 0 || err != nil {
			return hosts, err
		}
	}
	if cmp.Or(paths...) != "" || inAllocation() {
		return nil, fmt.Errorf("%w: this looks like a scheduler's job, but its list of nodes cannot be read; "+
			"give --hostfile", ErrNoNodes)
	}
	d.Warn(errors.New("no hostfile or allocation found, so only this node is covered; give --hostfile for more"))
	return []string{d.Host}, nil
}

// inAllocation reports whether a scheduler's variables say that there may be more nodes than this one.
func inAllocation() bool {
	isSet := func(name string) bool { return os.Getenv(name) != "" }
	// Only the first task of a parallel Grid Engine job has PE_HOSTFILE, but all have NHOSTS.
	severalHosts := isSet("SGE_JOB_SPOOL_DIR") && isSet("NHOSTS") && os.Getenv("NHOSTS") != "1"
	names := []string{"SLURM_JOB_ID", "LSB_JOBID", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE"}
	return severalHosts || slices.ContainsFunc(names, isSet)
}

func (d Discovery) read(hostfile string) ([]string, error) {
	if err := d.Runner.Reachable(hostfile); err != nil && hostfile != "" {
		return nil, fmt.Errorf("hostfile %s: %w", hostfile, err)
	}
	return ReadHostfile(hostfile)
}

func orNoNodes(hosts []string, err error) ([]string, error) {
	if err == nil && len(hosts) == 0 {
		err = ErrNoNodes
	}
	return hosts, err
}

func (d Discovery) ask(args ...string) string {
	command := child.Command{Args: args, Timeout: schedulerLimit}
	// A failure gives no output, so the caller goes on to the next source.
	out, _ := d.Runner.Output(context.Background(), command)
	return string(out)
}

// fromQstat finds the running PBS job that includes this host.
func (d Discovery) fromQstat() ([]string, error) {
	// Without -t, qstat prints nothing for a running array.
	table := d.ask("qstat", "-t", "-fn1wru", cmp.Or(os.Getenv("USER"), d.User))
	return pbsHosts(parseQstat(table), os.Getenv("PBS_JOBID"), d.Host)
}

// pbsHosts returns the hosts of the job with this id, or without an id of the one job that includes this host.
func pbsHosts(jobs []pbsJob, id, thisHost string) ([]string, error) {
	var mine, hosts []string
	isThisHost := func(host string) bool { return SameNode(host, thisHost) }
	// Ids in the table are cut short, so only the number is compared.
	wanted, _, _ := strings.Cut(id, ".")
	wholeArray := strings.HasSuffix(wanted, "[]")
	for _, j := range jobs {
		number, _, _ := strings.Cut(j.id, ".")
		inArray := wholeArray && strings.HasPrefix(number, strings.TrimSuffix(wanted, "]"))
		if number == wanted || inArray || id == "" && slices.ContainsFunc(j.hosts, isThisHost) {
			mine = append(mine, j.id)
			hosts = append(hosts, j.hosts...)
		}
	}
	if len(mine) > 1 && !wholeArray {
		return nil, fmt.Errorf("the PBS jobs %s and %s both run here; set PBS_JOBID=%s, or give --hostfile",
			mine[0], mine[1], job.ShellQuote(mine[0]))
	}
	return parseHostfile(strings.Join(hosts, "\n"))
}

type pbsJob struct {
	id    string
	hosts []string
}

// parseQstat reads the running jobs from either form of answer: a table, or attributes.
func parseQstat(text string) (jobs []pbsJob) {
	var id, state string
	add := func(execHost string) {
		j := pbsJob{id: id}
		for chunk := range strings.SplitSeq(execHost, "+") {
			host, _, _ := strings.Cut(chunk, "/")
			host, _, _ = strings.Cut(host, ":") // This port is pbs_mom's, not sshd's.
			j.hosts = append(j.hosts, host)
		}
		if state == "R" {
			jobs = append(jobs, j)
		}
	}
	for line := range strings.Lines(strings.ReplaceAll(text, "\n\t", "")) {
		switch words := strings.Fields(line); {
		case len(words) == 3 && words[0] == "Job":
			id = words[2]
			state = ""
		case len(words) == 3 && words[0] == "job_state":
			state = words[2]
		case len(words) == 3 && words[0] == "exec_host":
			add(words[2])
		case len(words) >= 12 && words[1] != "=":
			id = words[0]
			state = words[len(words)-3]
			add(words[len(words)-1])
		}
	}
	return jobs
}

func (d Discovery) fromSlurm() ([]string, error) {
	// The list is expanded here where possible, because scontrol exits 0 even on a bad list.
	list := cmp.Or(os.Getenv("SLURM_JOB_NODELIST"), os.Getenv("SLURM_NODELIST"))
	if list == "" {
		list = d.ask("scontrol", "show", "hostnames")
	}
	// An ssh session that Slurm has adopted has the job's id, but no list of nodes.
	if id := os.Getenv("SLURM_JOB_ID"); strings.TrimSpace(list) == "" && isNumber(id) {
		list = d.ask("squeue", "--noheader", "--all", "--jobs", id, "--format", "%N")
	}
	hosts, err := parseHostfile(list)
	if err != nil {
		return nil, fmt.Errorf("the list of Slurm nodes: %w", err)
	}
	return hosts, nil
}

func (d Discovery) fromLSF() ([]string, error) {
	// Where the file is not shared, it is on the job's first node only.
	if hosts, err := d.read(os.Getenv("LSB_DJOB_HOSTFILE")); !errors.Is(err, fs.ErrNotExist) {
		return orNoNodes(hosts, err)
	}
	for _, name := range []string{"LSB_MCPU_HOSTS", "LSB_HOSTS"} {
		names := slices.DeleteFunc(strings.Fields(os.Getenv(name)), isNumber)
		hosts, err := parseHostfile(strings.Join(names, "\n"))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		if len(hosts) > 0 {
			return hosts, nil
		}
	}
	return nil, nil
}

func (d Discovery) fromGridEngine() ([]string, error) {
	hosts, err := d.read(os.Getenv("PE_HOSTFILE"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return orNoNodes(hosts, err)
}

// Remote returns the hosts that are not this machine.
func (d Discovery) Remote(hosts []string) []string {
	own := []string{d.Host, "localhost", "127.0.0.1", "::1"}
	addresses, _ := net.InterfaceAddrs() // without them this node is reached by ssh too
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); ok && !network.IP.IsLoopback() {
			own = append(own, network.IP.String())
		}
	}
	var set hostSet
	set.add(hosts...)
	// If the list has both gpu01.a and gpu01.b, the short name gpu01 does not tell which of them is this machine.
	if !strings.Contains(d.Host, ".") && set.domainsOf(d.Host) > 1 {
		own = own[1:]
	}
	return slices.DeleteFunc(set.hosts, func(host string) bool {
		// Another port of this machine may lead into a container or a virtual machine.
		a := parseAddress(host)
		if a.user != "" && a.user != d.User || a.port != "" && a.port != "22" {
			return false
		}
		return slices.ContainsFunc(own, func(name string) bool { return SameNode(host, name) })
	})
}
