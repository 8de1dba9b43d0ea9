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
if printf '%s\n' "$receipt" | grep -Eq '^(survivors|gpu-held): '; then
	# PBS only logs a failed epilogue.
	pbsnodes -o "$(hostname -s)"
	exit 1
fi
