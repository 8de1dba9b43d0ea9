#!/bin/sh
# Slurm Epilog: stops whatever the job has left on this node. It fails, so that
# Slurm drains the node, only if a process survives or a GPU stays held.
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
! printf '%s\n' "$receipt" | grep -Eq '^(survivors|gpu-held): '
