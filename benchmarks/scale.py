"""What Redis and PostgreSQL cost: jobs a second, a deep queue, wake-up time and checkpoints."""

import argparse
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import psycopg
import redis

from batchmill.attempt import Checkpoint, Reply
from batchmill.store.db.database import Database
from batchmill.store.queue import claims, leases, outcomes
from batchmill.store.read import progress
from benchmarks.fleet import Fleet, running_fleet
from benchmarks.workloads import problem
from tests.support import stores
from tests.support.commands import wait_until
from tests.support.tiny_models import write_random_model

SCRIPTED = Path(__file__).with_name("scripted_executor.py")
GROUP = 64


def submit(fleet: Fleet, model: str, count: int):
    pick = random.Random(0)
    questions = [problem(pick)[0] for _ in range(1000)]
    return fleet.client.submit((f"{n}. {questions[n % 1000]}" for n in range(count)), model=model)


def median_ms(action: Callable[[], object], times: int = 41) -> float:
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1000


def postgres_cpu_seconds(fleet: Fleet) -> float:
    main = psutil.Process(fleet.postgres.pid)
    return sum(sum(process.cpu_times()[:4]) for process in (main, *main.children()))


@contextmanager
def scripted_worker(fleet: Fleet) -> Iterator[None]:
    model = write_random_model(fleet.shell.folder / "fast.gguf")
    command = [sys.executable, SCRIPTED, "worker", "--model", model, "--parallel", "256"]
    with subprocess.Popen(command, env=fleet.shell.env, stderr=subprocess.DEVNULL) as worker:
        try:
            yield
        finally:
            worker.terminate()


def throughput_and_wake_up(fleet: Fleet, jobs: int) -> None:
    batch = submit(fleet, "fast", jobs)
    cpu = postgres_cpu_seconds(fleet)
    with scripted_worker(fleet):
        wait_until(lambda: time.sleep(0.2) or batch.status().done, 600)
        cpu = postgres_cpu_seconds(fleet) - cpu
        sql = "SELECT max(finished_at) - min(started_at) AS span FROM results"
        seconds = stores.query(fleet.database_url, sql)[0]["span"].total_seconds()
        print(f"claimed and finished: {batch.status().succeeded / seconds:,.0f} jobs/s")
        print(f"PostgreSQL CPU for each job: {cpu / jobs * 1e6:,.0f} µs")
        fleet.client.enqueue("Warm up the client.", model="fast").result(10)
        delays = []
        for n in range(30):
            time.sleep(0.1 + n % 7 * 0.05)
            start = time.perf_counter()
            fleet.client.enqueue("Hi", model="fast").result(10)
            delays.append((time.perf_counter() - start) * 1000)
        print(
            f"idle worker, enqueue to result: median {statistics.median(delays):.0f} ms, "
            f"longest {max(delays):.0f} ms"
        )


def steady_costs(fleet: Fleet, database: Database) -> None:
    """What a worker asks of PostgreSQL when its jobs are long, and end one by one."""
    submit(fleet, "long", GROUP)
    worker = stores.worker(model="long", lease_seconds=600)
    jobs = claims.claim(database, worker, GROUP)
    rounds, cpu = 200, postgres_cpu_seconds(fleet)
    for n in range(rounds):
        saved = [
            Checkpoint(*job.key, n * 100, n * 400, Reply("word" * 100, bytes(400)), 60, 0)
            for job in jobs
        ]
        outcomes.record(database, checkpoints=saved)
    used = postgres_cpu_seconds(fleet) - cpu
    print(f"PostgreSQL CPU for each checkpoint: {used / rounds / GROUP * 1e6:,.0f} µs")
    leases.give_up(database, worker)
    submit(fleet, "long", rounds - GROUP)
    cpu = postgres_cpu_seconds(fleet)
    for _ in range(rounds):
        outcomes.record(database, [stores.success(*claims.claim(database, worker, 1))])
    used = postgres_cpu_seconds(fleet) - cpu
    print(f"PostgreSQL CPU for a job claimed and finished alone: {used / rounds * 1e3:.1f} ms")
    leases.give_up(database, worker)
    with scripted_worker(fleet):
        wait_until(lambda: progress.overview(database).workers)
        time.sleep(2)
        cpu = postgres_cpu_seconds(fleet)
        time.sleep(10)
        used = postgres_cpu_seconds(fleet) - cpu
        print(f"PostgreSQL CPU for a worker's polling: {used * 100:.0f} ms/s")


def deep_queue(fleet: Fleet, database: Database, waiting: int) -> None:
    model = f"deep-{waiting}"
    start = time.perf_counter()
    batch = submit(fleet, model, waiting)
    rate = waiting / (time.perf_counter() - start)
    # PostgreSQL does this by itself after a large submit, and would share the cores with the test.
    with psycopg.connect(fleet.database_url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")
    worker = stores.worker(model, model=model, lease_seconds=600)
    claim = median_ms(lambda: claims.claim(database, worker, GROUP))
    leases.give_up(database, worker)
    status = median_ms(lambda: (batch.status(), progress.overview(database)))
    with redis.Redis.from_url(fleet.redis.url) as server:
        held = server.info("memory")["used_memory"] / 1e6
    print(
        f"{waiting:,} waiting: claim of {GROUP} {claim:.1f} ms, status {status:.1f} ms, "
        f"Redis {held:.1f} MB, submitted at {rate:,.0f} jobs/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=40_000, help="for the jobs a second")
    parser.add_argument("--waiting", type=int, nargs="*", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    with running_fleet() as fleet, closing(Database(fleet.database_url)) as database:
        throughput_and_wake_up(fleet, arguments.jobs)
        steady_costs(fleet, database)
        for waiting in arguments.waiting:
            deep_queue(fleet, database, waiting)


if __name__ == "__main__":
    main()
