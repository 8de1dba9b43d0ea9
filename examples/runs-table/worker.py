"""A worker that claims a row, launches a simulator, and never looks at the row again."""

import os
import sqlite3
import subprocess
import sys


def claim(db: sqlite3.Connection) -> int:
    """Mark the first queued run as running, and return its id."""
    with db:
        (run_id,) = db.execute("SELECT min(id) FROM runs WHERE status = 'queued'").fetchone()
        db.execute("UPDATE runs SET status = 'running' WHERE id = ?", (run_id,))
    return int(run_id)


def main(path: str) -> None:
    run_id = claim(sqlite3.connect(path))
    simulator = subprocess.Popen(
        ["sleep", "60"],
        env={**os.environ, "DEMO_RUN_ID": str(run_id)},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    print(simulator.pid)


if __name__ == "__main__":
    main(sys.argv[1])
