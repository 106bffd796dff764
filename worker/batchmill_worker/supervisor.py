"""Keep an executor running. When it dies, that costs the guilty job and no other."""

import logging
import threading
from typing import Self

from batchmill.request import Assignment
from batchmill.result import Failure, Outcome
from batchmill_worker.child import Child, ExecutorDiedError
from batchmill_worker.executor.protocol import Report, Setup

logger = logging.getLogger(__name__)

# A job fails once the executor has died this often with that job alone in it.
RETRY_BUDGET = 2

_Jobs = dict[tuple[str, int], Assignment]


class Supervisor:
    """After a death, the jobs in flight run again in halves, until the guilty one is alone."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._closed = False
        self._in_flight: _Jobs = {}
        # Groups that wait for the executor to be empty. New jobs join the last.
        self._backlog: list[_Jobs] = []
        self._strikes = 0
        self._child = Child(setup)
        try:
            self.ready = self._child.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, assignments: list[Assignment]) -> None:
        jobs = {(job.job_id, job.attempt): job for job in assignments}
        with self._lock:
            if self._backlog:
                self._backlog[-1].update(jobs)
            else:
                self._send(jobs)

    def receive(self) -> Report | None:
        """The next report, or `None` once closed. For one thread only."""
        try:
            report = self._child.receive()
        except ExecutorDiedError as death:
            if (failed := self._restart(death)) is None:
                return None
            report = Report(failed, 0)
        with self._lock:
            for outcome in report.outcomes:
                self._in_flight.pop((outcome.job_id, outcome.attempt), None)
                self._strikes = 0
            if self._backlog and not self._in_flight:
                self._send(self._backlog.pop(0))
        return report

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._child.kill()

    def _send(self, jobs: _Jobs) -> None:
        self._in_flight.update(jobs)
        self._child.send(list(jobs.values()))

    def _restart(self, death: ExecutorDiedError) -> list[Outcome] | None:
        with self._lock:
            if self._closed:
                return None
            suspects, self._in_flight = list(self._in_flight.items()), {}
            logger.warning("%s, with %d jobs in flight; restarting it", death, len(suspects))
            self._strikes = self._strikes + 1 if len(suspects) == 1 else 0
            failed = []
            if self._strikes == RETRY_BUDGET:
                failure = Failure(code="executor_crashed", message=f"on this job alone, {death}")
                failed = [Outcome(*suspects.pop()[0], error=failure)]
            half = len(suspects) // 2
            groups = [dict(group) for group in (suspects[:half], suspects[half:]) if group]
            self._backlog = groups + (self._backlog or [{}])
            self._child = Child(self._setup)
        self._child.wait_until_ready()
        return failed
