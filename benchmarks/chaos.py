"""Three workers, 2,000 jobs and 50 seeded faults: what is lost, repeated or thrown away?

The model is real llama.cpp with made-up weights, whose text depends on the seed alone. Every reply
is compared with that of an undisturbed run.
"""

import argparse
import logging
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import redis

from benchmarks.fleet import Fleet, running_fleet
from tests.support.commands import KILLED_PRODUCER, sampled_tokens, wait_until
from tests.support.executors import Executor
from tests.support.stores import query
from tests.support.tiny_models import write_scripted_model

WORKERS, PARALLEL = 3, 16
LEASE, CHECKPOINT, HANG, STEP = 4, 0.5, 3, 0.04
KILLS = ["sigkill", "freeze", "crash_executor", "hang_executor"]
FAULTS = [*KILLS, "sigterm", "restart_redis", "empty_redis", "restart_postgres", "kill_producer"]


class Chaos:
    def __init__(self, fleet: Fleet, pick: random.Random) -> None:
        self.fleet, self.pick = fleet, pick
        self.counts = fleet.shell.folder / "counts"
        self.counts.mkdir()
        self.model = write_scripted_model(fleet.shell.folder / "m.gguf", [b"a"])
        self.workers = [self.start() for _ in range(WORKERS)]

    def start(self) -> subprocess.Popen:
        return self.fleet.shell.start_worker(
            self.model,
            *("--parallel", PARALLEL, "--lease-seconds", LEASE),
            *("--checkpoint-seconds", CHECKPOINT, "--hang-seconds", HANG),
            PROBE_STEP_SECONDS=STEP,
            PROBE_COUNTS=self.counts,
        )

    def sigkill(self) -> None:
        self._replace(signal.SIGKILL)

    def sigterm(self) -> None:
        assert self._replace(signal.SIGTERM) == 0

    def freeze(self) -> None:
        """The whole machine: worker and executor."""
        worker = psutil.Process(self.pick.choice(self.workers).pid)
        family = [worker, *worker.children()]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(LEASE + 1 if number == signal.SIGSTOP else 0)

    def crash_executor(self) -> None:
        self._signal_executor(self.pick.choice([signal.SIGSEGV, signal.SIGABRT]))

    def hang_executor(self) -> None:
        self._signal_executor(signal.SIGSTOP)

    def restart_redis(self) -> None:
        self._restart(self.fleet.redis)

    def empty_redis(self) -> None:
        with redis.Redis.from_url(self.fleet.redis.url) as server:
            server.flushall()

    def restart_postgres(self) -> None:
        self._restart(self.fleet.postgres)

    def kill_producer(self) -> None:
        killed = subprocess.run([sys.executable, "-c", KILLED_PRODUCER], env=self.fleet.shell.env)
        assert killed.returncode == -signal.SIGKILL

    def _replace(self, number: signal.Signals) -> int:
        worker = self.workers.pop(self.pick.randrange(WORKERS))
        if number == signal.SIGKILL:
            # As if it were on another machine, where only the lease tells that it is dead.
            query(self.fleet.database_url, "UPDATE workers SET process = 'elsewhere'")
        worker.send_signal(number)
        status = worker.wait(10)
        self.workers.append(self.start())
        return status

    def _signal_executor(self, number: signal.Signals) -> None:
        for child in psutil.Process(self.pick.choice(self.workers).pid).children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def _restart(self, server) -> None:
        server.stop()
        time.sleep(self.pick.uniform(0, 3))
        server.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=50)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    pick = random.Random(arguments.seed)
    fields = {"prompt": "Go", "temperature": 50, "ignore_eos": True}
    requests = [
        {**fields, "seed": n, "custom_id": n, "max_tokens": pick.randint(10, 120)}
        for n in range(arguments.jobs)
    ]
    faults = pick.choices(FAULTS, k=arguments.faults)
    with running_fleet() as fleet:
        chaos = Chaos(fleet, pick)
        expected = Executor(chaos.model, parallel=64).run(requests)
        start = time.monotonic()
        batch = fleet.client.submit(requests, model="m")
        during = 0
        for fault in faults:
            time.sleep(pick.uniform(0.2, 1))
            during += not batch.status().done
            getattr(chaos, fault)()
        results = list(batch.as_completed(timeout=600))
        seconds = time.monotonic() - start
        wait_until(lambda: len(query(fleet.database_url, "SELECT id FROM batches")) == 1)
        rows = query(fleet.database_url, "SELECT custom_id FROM results")
        stored = batch.status().usage.completion_tokens
        thrown_away = sampled_tokens(chaos.counts) - stored
        survivors = sum(worker.poll() is None for worker in chaos.workers)

    good = [result for result in results if result.status == "succeeded"]
    kills = sum(fault in KILLS for fault in faults)
    bound = round(kills * PARALLEL * CHECKPOINT / STEP)
    failures = {
        "jobs lost": len(requests) - len({result.custom_id for result in good}),
        "jobs duplicated": len(rows) + len(results) - 2 * len(requests),
        "texts changed": sum(r.text != expected[int(r.custom_id)].replies[0].text for r in good),
        "workers that gave up": WORKERS - survivors,
    }
    print(f"{len(faults)} faults in {seconds:.0f} s, {during} of them before the batch ended:")
    print(", ".join(f"{count} {fault}" for fault, count in sorted(Counter(faults).items())))
    for label, count in failures.items():
        print(f"{label}: {count}")
    print(f"tokens stored: {stored:,}")
    print(f"tokens thrown away: {thrown_away:,}")
    print(f"one checkpoint interval for each running job at each of {kills} kills: {bound:,}")
    sys.exit(any(failures.values()) or thrown_away > bound)


if __name__ == "__main__":
    main()
