#!/bin/sh
# Slurm Epilog: stops whatever the job has left on this node. It drains the
# node, and fails, only if a process survives or a GPU stays held.
#
#     Epilog=/usr/share/quench/slurm/epilog.sh

# Slurm gives an epilog no PATH.
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

receipt=$(quench sweep --declare-ended "slurm:$SLURM_JOB_ID" --check-gpus --grace 5s --timeout 30s --yes 2>&1)
case $receipt in
"gone: no process to stop") exit 0 ;;
esac
printf '%s\n' "$receipt" | logger -t quench-epilog
printf '%s\n' "$receipt"
printf '%s\n' "$receipt" | grep -Eq '^(survivors|gpu-held): ' || exit 0

# The reason is the first line that blames a process, or else names one or a GPU, or else the outcome.
reason=$(printf '%s\n' "$receipt" | grep -E -m 1 '^ +(SURVIVED|note:.* pid) [0-9]') ||
	reason=$(printf '%s\n' "$receipt" | grep -E -m 1 '^ +spared [0-9]') ||
	reason=$(printf '%s\n' "$receipt" | grep -E -m 1 '^ +note: GPU [0-9]') ||
	reason=$(printf '%s\n' "$receipt" | tail -n 1)
reason=$(printf 'quench: %s' "${reason#  }" | tr -d "\"'" | cut -c 1-250)
# Slurm keeps the first reason, which would otherwise be "Epilog error".
timeout 20 scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="$reason"
exit 1
