#!/bin/sh
# HTCondor USER_JOB_WRAPPER: puts each job under `quench run`, so that nothing of
# it outlives its removal, or the death of its starter. The job still gets
# every signal and all its time to shut down, and is recorded as it has ended.
#
#     USER_JOB_WRAPPER = /usr/share/quench/htcondor/job-wrapper.sh

# The job's own PATH may be empty. Without quench, the job still runs.
quench=$(PATH=/usr/local/bin:/usr/bin:/bin:$PATH command -v quench) || exec "$@"

# The ad goes with the scratch folder; this lets a sweep name the job afterwards.
while read -r key _ value; do
	if [ "$key" = GlobalJobId ]; then
		value=${value#\"}
		export QUENCH_CONDOR_JOB="${value%\"}"
	fi
done <"${_CONDOR_JOB_AD:-/dev/null}"

# HTCondor leaves SIGPIPE ignored. A Go program cannot see that it was, so quench is told.
while read -r key value; do
	if [ "$key" = SigIgn: ]; then
		export QUENCH_IGNORED_SIGNALS="$value"
	fi
done </proc/$$/status

# A slot account has no home. HTCondor sends no subfolder back unless asked to.
export QUENCH_STATE_DIR="${QUENCH_STATE_DIR:-${_CONDOR_SCRATCH_DIR:-/tmp}/.quench}"
# Nor may a fault in quench's configuration fail every job on the node.
"$quench" run -- /bin/sh -c : || exec "$@"
exec "$quench" run --transparent --die-with-parent -- "$@"
