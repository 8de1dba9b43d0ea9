package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// Slurm starts a cluster "t" of nodes n1 to nN, which all run in this sandbox,
// and sets SLURM_CONF. extra are further lines of slurm.conf.
func Slurm(dir string, nodes int, extra ...string) error {
	if err := Private(nodes); err != nil {
		return err
	}
	if err := configureSlurm(dir, nodes, extra); err != nil {
		return err
	}
	return startSlurm(dir, nodes, func(string) []string { return nil })
}

// SlurmCluster starts Slurm on a Cluster, so that no node sees the processes of another.
func SlurmCluster(dir string, nodes int, extra ...string) (head []string, err error) {
	if err := inSandbox(); err != nil {
		return nil, err
	}
	// A login has no SLURM_CONF, and a node has only the mounts that were made before it started.
	err = errors.Join(configureSlurm(dir, nodes, extra), syscall.Mount(dir, "/etc/slurm", "", syscall.MS_BIND, ""))
	if err == nil {
		head, err = Cluster(dir, nodes)
	}
	if err != nil {
		return nil, err
	}
	return head, startSlurm(dir, nodes, func(node string) []string { return []string{"ssh", node} })
}

func configureSlurm(dir string, nodes int, extra []string) error {
	conf := filepath.Join(dir, "slurm.conf")
	lines := append([]string{
		"ClusterName=t", "SlurmctldHost=" + Host + "(127.0.0.1)", "SlurmUser=root",
		"StateSaveLocation=/run/state", "SlurmdSpoolDir=/run/spool-%n", "SlurmdPidFile=/run/slurmd-%n.pid",
		"SlurmctldPidFile=/run/slurmctld.pid",
		"MailProg=/bin/true", "ProctrackType=proctrack/pgid", "SelectType=select/cons_tres",
		"SelectTypeParameters=CR_CPU", "SlurmdParameters=config_overrides",
		"ReturnToService=2", "MessageTimeout=3", "AuthInfo=cred_expire=5",
		"SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
		"PartitionName=main Nodes=ALL Default=YES", "PartitionName=secret Nodes=ALL Hidden=YES",
	}, extra...)
	for i := 1; i <= nodes; i++ {
		node := fmt.Sprintf("NodeName=n%d NodeHostname=n%[1]d NodeAddr=127.0.0.1 Port=%d CPUs=64", i, 7000+i)
		lines = append(lines, node)
	}
	// Slurm 22.05 cannot be told to do without cgroups, but it does not miss those of version 1.
	plugin := "disabled"
	if version, _ := exec.Command("slurmd", "-V").Output(); strings.Contains(string(version), " 22.") {
		plugin = "cgroup/v1"
	}
	return errors.Join(
		syscall.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""),
		os.Setenv("SLURM_CONF", conf),
		writeLines(conf, lines...),
		writeLines(filepath.Join(dir, "cgroup.conf"), "CgroupPlugin="+plugin),
	)
}

// startSlurm starts each node's daemon with the prefix that on returns for that node.
func startSlurm(dir string, nodes int, on func(node string) []string) error {
	err := errors.Join(
		os.Mkdir("/run/munge", 0o755),
		run(dir, "mungekey", "--keyfile=/run/munge/key"),
		run(dir, "munged", "--force",
			"--key-file=/run/munge/key", "--log-file=/run/munge/log", "--seed-file=/run/munge/seed"),
		run(dir, "slurmctld", "-c", "-L", "/run/slurmctld.log"),
	)
	for i := 1; i <= nodes && err == nil; i++ {
		node := fmt.Sprint("n", i)
		err = run(dir, append(on(node), "slurmd", "-N", node, "-L", "/run/slurmd.log")...)
	}
	if err != nil {
		return err
	}
	return awaitOutput(strings.Repeat("idle\n", nodes), "sinfo", "-h", "-N", "-p", "main", "-t", "idle", "-o", "%T")
}

// Condor starts an HTCondor pool of one machine, whose full name is host, in a sandbox with
// Options.Root. extra are further lines of its configuration. Start Slurm first, if both are wanted.
func Condor(host string, extra ...string) error {
	if err := nameHost(host); err != nil {
		return err
	}
	lines := strings.Fields(`CONDOR_HOST=127.0.0.1 NETWORK_INTERFACE=127.0.0.1 BIND_ALL_INTERFACES=false
		ENABLE_KERNEL_TUNING=false DISCARD_SESSION_KEYRING_ON_STARTUP=false BASE_CGROUP=
		CONDOR_DEVELOPERS=NONE CONDOR_DEVELOPERS_COLLECTOR=NONE MAIL=/bin/true SENDMAIL=/bin/true
		DOCKER= SINGULARITY= RunBenchmarks=false BENCHMARKS_JOBLIST= FILETRANSFER_PLUGINS= STARTD_CRON_JOBLIST=
		SEC_DEFAULT_AUTHENTICATION_METHODS=FS TRUST_UID_DOMAIN=true ALLOW_READ=* ALLOW_WRITE=* ALLOW_DAEMON=*
		ALLOW_NEGOTIATOR=* ALLOW_ADMINISTRATOR=* ALLOW_ADVERTISE=*
		NUM_CPUS=32 MEMORY=32000 JOB_DEFAULT_REQUESTDISK=1000
		NEGOTIATOR_INTERVAL=1 NEGOTIATOR_MIN_INTERVAL=1 NEGOTIATOR_CYCLE_DELAY=1 SCHEDD_MIN_INTERVAL=0
		SCHEDD_INTERVAL=1 UPDATE_INTERVAL=2 DAGMAN_USER_LOG_SCAN_INTERVAL=1 MASTER_BACKOFF_CONSTANT=1`)
	// The procd adopts an orphan if one of its scans meets it beside its parent. With these, it scans only when a job
	// starts or ends, so the same processes escape every time.
	lines = append(lines, "PROCD_MAX_SNAPSHOT_INTERVAL=3600", "PID_SNAPSHOT_INTERVAL=3600",
		"STARTER_INITIAL_UPDATE_INTERVAL=3600", "STARTER_UPDATE_INTERVAL=3600")
	lines = append(lines, "use ROLE: CentralManager, Submit, Execute")
	err := errors.Join(
		writeLines("/etc/condor/config.d/50-test", append(lines, extra...)...),
		run("/", "install", "-d", "-o", "condor", "-g", "condor", "/run/condor", "/run/lock/condor"),
	)
	if err == nil {
		err = run("/", "condor_master")
	}
	if err != nil {
		return err
	}
	return awaitOutput(host, "condor_status", "-schedd", "-af", "Name")
}

// GridEngine starts a cell with one queue, "all.q", on this machine, in a sandbox with Options.Root.
// Unlike Debian's default, it does not kill by the job's extra group, so that a job can leave a process.
func GridEngine() error {
	const host = Host + ".test"
	if err := nameHost(host); err != nil {
		return err
	}
	const script = `
		change() { printf '#!/bin/sh\nsed -i "%s" "$1"; touch -d tomorrow "$1"\n' "$1" >/run/edit; chmod +x /run/edit; }
		export EDITOR=/run/edit
		qconf -as "$0"
		change 's/^execd_params.*/execd_params ENABLE_ADDGRP_KILL=false/; s/^mailer.*/mailer \/bin\/true/'
		qconf -mconf
		change 's/^schedule_interval.*/schedule_interval 0:0:1/; s/^job_load_adjustments.*/job_load_adjustments NONE/'
		qconf -msconf
		change "s/^hostlist.*/hostlist $0/; s/^slots.*/slots 64/; s/^load_thresholds.*/load_thresholds NONE/
			s/^pe_list.*/pe_list NONE/; s/^shell .*/shell \/bin\/sh/"
		qconf -aq all.q
		sge_execd`
	if err := startQmaster(host); err != nil {
		return err
	}
	if err := run("/", "sh", "-ec", script, host); err != nil {
		return err
	}
	// The queue has a load once its daemon has reported.
	return awaitOutput("load_avg", "qstat", "-F", "load_avg")
}

func startQmaster(host string) error {
	const root = "/var/lib/gridengine"
	err := errors.Join(
		os.Setenv("SGE_ROOT", root),
		os.Setenv("SGE_CELL", "default"),
		writeLines(root+"/default/common/act_qmaster", host),
		run("/", "install", "-d", "-o", "sgeadmin", "-g", "sgeadmin", "/run/gridengine"),
	)
	if err == nil {
		err = run("/", "sge_qmaster")
	}
	if err != nil {
		return err
	}
	// The command returns before its daemon listens.
	return awaitOutput("execd_spool_dir", "qconf", "-sconf")
}

// nameHost makes host the sandbox's full name, which is the first that the hosts file has for its address.
func nameHost(host string) error {
	if err := inSandbox(); err != nil {
		return err
	}
	hosts, err := os.ReadFile("/etc/hosts")
	_, nodes, _ := strings.Cut(string(hosts), "\n")
	return errors.Join(err, setHosts("127.0.0.1 "+host+" "+Host+" localhost\n"+nodes), secondAddress())
}

func writeLines(path string, lines ...string) error {
	return os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o644)
}

// awaitOutput runs a command until it prints a text.
func awaitOutput(text string, command ...string) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		out, _ := exec.Command(command[0], command[1:]...).CombinedOutput()
		if strings.Contains(string(out), text) {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%s never printed %q, but: %s", command[0], text, out)
		}
	}
}
