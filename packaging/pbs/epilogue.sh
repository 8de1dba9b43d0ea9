#!/bin/sh
# PBS and Torque epilogue: stops whatever the job has left on this node. Only if
# a process survives or a GPU stays held, it takes the node offline and fails.
#
# Copy it to mom_priv/epilogue, owned by root, with mode 500.

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/pbs/bin

# These fit within the 30 s that OpenPBS allows an epilogue.
receipt=$(quench sweep --declare-ended "pbs:$1" --check-gpus --grace 5s --timeout 12s --yes 2>&1)
case $receipt in
"gone: no process to stop") exit 0 ;;
esac
printf '%s\n' "$receipt" | logger -t quench-epilogue
printf '%s\n' "$receipt"
printf '%s\n' "$receipt" | grep -Eq '^(survivors|gpu-held): ' || exit 0

# The reason is the first line that names a process, or else a GPU, or else the outcome.
reason=$(printf '%s\n' "$receipt" | grep -E -m 1 '^ +(SURVIVED|spared|note:.* pid) [0-9]') ||
	reason=$(printf '%s\n' "$receipt" | grep -E -m 1 '^ +note: GPU [0-9]') ||
	reason=$(printf '%s\n' "$receipt" | tail -n 1)
reason=$(printf 'quench: %s' "${reason#  }" | tr -d "\"'" | cut -c 1-250)
# PBS only logs a failed epilogue. OpenPBS takes a comment with -C, and Torque with -N.
node=$(hostname -s)
pbsnodes -o -C "$reason" "$node" || pbsnodes -o -N "$reason" "$node"
exit 1
