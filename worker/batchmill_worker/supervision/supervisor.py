"""Keep an executor running. When it dies or hangs, that costs the guilty job and no other."""

import logging
import threading
import time
from collections.abc import Iterable
from typing import Self

from batchmill.attempt import Assignment, AttemptKey, Outcome
from batchmill.errors import ModelError
from batchmill.result import Failure
from batchmill_worker.protocol import Ready, Report, Setup, Withdrawal
from batchmill_worker.supervision.child import Child, ExecutorDiedError
from batchmill_worker.supervision.quarantine import Quarantine

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_RESTART_TRIES = 3
# A reload has hung once it takes this many times the first load, and the usual limit on top.
_RELOAD_FACTOR = 5


class Supervisor:
    def __init__(self, setup: Setup, hang_seconds: float) -> None:
        self._setup = setup
        self._hang_seconds = hang_seconds
        self._lock = threading.Lock()
        self._closed = False
        self._jobs = Quarantine()
        self._leaving: set[AttemptKey] = set()
        self.restarts = 0
        self._child = Child(setup)
        start = time.monotonic()
        try:
            self.ready = self._wait_until_ready(tries=1, timeout=None)
        except BaseException:
            self.close()
            raise
        self._reload_seconds = hang_seconds + _RELOAD_FACTOR * (time.monotonic() - start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, assignments: list[Assignment]) -> None:
        with self._lock:
            self._send(self._jobs.add(assignments))

    def withdraw(self, keys: Iterable[AttemptKey]) -> None:
        """Each of these jobs will be reported as withdrawn, unless it ends first."""
        with self._lock:
            held = [key for key in keys if self._jobs.holds(key)]
            self._leaving.update(held)
            if sent := [key for key in held if key in self._jobs.in_flight]:
                self._child.send(Withdrawal(sent))

    def receive(self) -> Report | None:
        """The next report, or `None` once closed. For one thread only."""
        try:
            report = self._next_report()
        except ExecutorDiedError as death:
            if (outcomes := self._restart(death)) is None:
                return None
            report = Report(outcomes)
        with self._lock:
            self._leaving.difference_update(report.departures())
            report.withdrawn += self._leaving - self._jobs.in_flight
            self._leaving &= self._jobs.in_flight
            self._send(self._jobs.note(report))
        return report

    def close(self) -> None:
        # Not under the lock, which a send to a frozen executor may hold.
        self._closed = True
        self._child.kill()

    def _send(self, assignments: list[Assignment]) -> None:
        if assignments:
            self._child.send(assignments)

    def _next_report(self) -> Report:
        # Polls are counted, and not the clock: a machine that was suspended has not hung.
        silence = 0.0
        while (report := self._child.receive(_POLL_SECONDS)) is None:
            if self._leaving - self._jobs.in_flight:
                return Report()
            silence = silence + _POLL_SECONDS if self._jobs.in_flight else 0
            if silence >= self._hang_seconds:
                self._child.kill()
                raise ExecutorDiedError(f"the executor hung for {self._hang_seconds:g} s")
        return report

    def _restart(self, death: ExecutorDiedError) -> list[Outcome] | None:
        with self._lock:
            if self._closed:
                return None
            job_ids = " ".join(sorted(job_id for job_id, _ in self._jobs.in_flight))
            logger.warning("%s; restarting it. In flight: %s", death, job_ids or "none")
            guilty = self._jobs.after_death()
            self._child = Child(self._setup)
        self.restarts += 1
        try:
            self._wait_until_ready(_RESTART_TRIES, self._reload_seconds)
        except ModelError:
            if self._closed:
                return None
            raise
        failure = Failure(code="executor_crashed", message=f"on this job alone, {death}")
        return [Outcome(*guilty, error=failure)] if guilty else []

    def _wait_until_ready(self, tries: int, timeout: float | None) -> Ready:
        while True:
            if self._closed:
                self._child.kill()
            try:
                ready = self._child.wait_until_ready(timeout)
            except ExecutorDiedError as death:
                tries -= 1
                if not tries or self._closed:
                    raise ModelError(
                        f"{self._setup.model_path}: while loading it, {death}"
                    ) from None
                self._child = Child(self._setup)
            else:
                # Free memory may differ at a restart, but jobs must keep the limits they had.
                self._setup = self._setup.pinned_to(ready.sizes)
                return ready
