#!/bin/sh
# Shows a cancelled row whose simulator lives on, and the cure. It needs python3,
# and quench on PATH or Go to build it. It stops nothing but its own simulator.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
watcher=
trap '[ -z "$watcher" ] || kill "$watcher"; rm -rf "$work"' EXIT

if ! command -v quench >/dev/null; then
	(cd "$here/../.." && go build -o "$work/quench" ./cmd/quench)
	PATH=$work:$PATH
fi
export QUENCH_STATE_DIR="$work/state"

sql() {
	python3 -c 'import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as db:
    for row in db.execute(sys.argv[2]): print(*row)' "$work/runs.db" "$1"
}

sql "CREATE TABLE runs (id INTEGER PRIMARY KEY, status TEXT, outcome TEXT)"
sql "INSERT INTO runs VALUES (7, 'queued', NULL)"
simulator=$(python3 "$here/worker.py" "$work/runs.db")
echo "1. The worker has claimed run 7. Its simulator is pid $simulator."

sql "UPDATE runs SET status = 'cancelled' WHERE id = 7"
echo "2. Someone cancels the row. A status is not a signal:"
quench ls --db "$work/runs.db" --table runs --match env:DEMO_RUN_ID

echo "3. The cure, with no change to the worker:"
quench watch --only row --db "$work/runs.db" --table runs --match env:DEMO_RUN_ID \
	--on-stopped "UPDATE runs SET outcome = :outcome WHERE id = :id" &
watcher=$!
until [ -n "$(sql "SELECT 1 FROM runs WHERE outcome IS NOT NULL")" ]; do
	kill -0 "$watcher"
	sleep 0.2
done
echo "4. The row now reads: $(sql "SELECT * FROM runs")"
