#!/bin/sh
# Slurm HealthCheckProgram: drains this node for an unkillable process or a sick
# GPU. It stops nothing, and never resumes a node.
#
#     HealthCheckProgram=/usr/share/quench/slurm/healthcheck.sh
#     HealthCheckInterval=300
#
# To drain it also for a process that uses a GPU outside any job, write
# QUENCH_DRAIN_STRAYS=1 in /etc/default/quench-healthcheck.

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# shellcheck source=/dev/null
[ ! -r /etc/default/quench-healthcheck ] || . /etc/default/quench-healthcheck

# The driver of a large machine may take 30 s to answer.
set -- --driver-timeout 30s
[ "${QUENCH_DRAIN_STRAYS:-0}" = 0 ] || set -- "$@" --strays

# Slurm kills a health check after 60 s. A leftover is the epilog's business,
# as is memory that a live process keeps, and a missing nvidia-smi says nothing of the GPUs.
problem=$(timeout 45 quench doctor "$@" 2>/dev/null | awk '
	/says nothing of the GPUs/ { delete found[last] }
	/^[^ ]/ { last = NR }
	/whose memory is kept by/ { next }
	/^ATTENTION +(unkillable|stray|driver|gpu|xid|hung task)[ :]/ { sub(/^ATTENTION +/, ""); found[NR] = $0 }
	END {
		for (line = 1; line <= NR; line++) if (found[line] ~ /^unkillable/) { print found[line]; exit }
		for (line = 1; line <= NR; line++) if (found[line] != "") { print found[line]; exit }
	}')
[ -n "$problem" ] || exit 0

node=${SLURMD_NODENAME:-$(hostname -s)}
# A node that is drained already keeps its reason.
case $(timeout 5 sinfo --noheader --all --nodes="$node" --format=%T) in
drain*) exit 1 ;;
esac
reason=$(printf 'quench: %s' "$problem" | tr -d "\"'" | cut -c 1-250)
printf '%s\n' "$reason" | logger -t quench-healthcheck
timeout 8 scontrol update NodeName="$node" State=DRAIN Reason="$reason"
exit 1
