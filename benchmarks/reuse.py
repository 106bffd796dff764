"""How long a file of mostly finished rows takes to reach its new ones, beside a plain submit."""

import argparse
import gc
import os
import subprocess
import sys
import time
from contextlib import closing

from batchmill.store.db.database import Database
from batchmill.store.queue import claims, leases, outcomes, reuse
from benchmarks.files import PEAK, REPLY, TEMPLATE, report, start, write_table
from benchmarks.fleet import Fleet, running_fleet
from tests.support import stores

WORKER = stores.worker(lease_seconds=3600)


def look_up(url: str) -> None:
    """What a worker does between its claims, in a process whose memory can be told apart."""
    gc.set_threshold(50_000)  # as the command line does
    started, claimed = time.perf_counter(), 0
    with closing(Database(url)) as database:
        while reuse.advance(database, WORKER, context=4096):
            if (new := len(claims.claim(database, WORKER, 10_000))) and not claimed:
                print(f"  first claim after {time.perf_counter() - started:.1f} s", file=sys.stderr)
            claimed += new
    print(f"  {claimed:,} jobs to generate", file=sys.stderr)


def measure(fleet: Fleet, url: str, rows: int, more: int) -> None:
    print(f"{url.partition(':')[0]}, {rows:,} finished rows and {more:,} new ones at the end")
    submit = ["submit", "in.csv", "--model", WORKER.model, *TEMPLATE]
    write_table(fleet.shell.folder / "in.csv", rows)
    report("plain submit", rows, *start(fleet, url, *submit))
    with closing(Database(url)) as database:
        while jobs := claims.claim(database, WORKER, 5000):
            outcomes.record(database, [stores.success(job, REPLY, 64) for job in jobs])
        write_table(fleet.shell.folder / "in.csv", rows + more)
        os.sync()
        report("submit --reuse", rows, *start(fleet, url, *submit, "--reuse"))
        program = "import sys; from benchmarks.reuse import look_up; look_up(sys.argv[1])"
        command = [sys.executable, "-c", PEAK, sys.executable, "-c", program, url]
        started = time.perf_counter()
        report("lookups", rows, subprocess.Popen(command, stdout=subprocess.PIPE), started)
        leases.give_up(database, WORKER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--more", type=int, default=1000)
    arguments = parser.parse_args()
    with running_fleet() as fleet:
        for url in (f"sqlite:///{fleet.shell.folder / 'bench.db'}", fleet.database_url):
            measure(fleet, url, arguments.rows, arguments.more)


if __name__ == "__main__":
    main()
