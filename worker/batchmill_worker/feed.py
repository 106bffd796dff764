"""Move jobs from SQL into the executor, and their outcomes back. `run` and `worker` share this."""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

from batchmill.errors import DatabaseError
from batchmill.result import Outcome
from batchmill.store import claims, leases, outcomes
from batchmill.store.database import Database
from batchmill.store.outcomes import Ended
from batchmill_worker.supervisor import Supervisor

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_RENEWALS_PER_LEASE = 4


class Claim:
    """The jobs of one claim, for whoever waits until they have all left the worker."""

    def __init__(self, size: int) -> None:
        self.size = self._left = size
        self._gone = threading.Event()

    def count_down(self) -> None:
        self._left -= 1
        if not self._left:
            self._gone.set()

    def wait(self) -> None:
        if self.size:
            self._gone.wait()


class Feed:
    """Three threads stand behind it: one takes reports, one commits them, one renews the lease."""

    def __init__(
        self,
        database: Database,
        executor: Supervisor,
        *,
        model: str,
        fingerprint: str,
        lease_seconds: float,
        batch_id: str | None = None,
        on_ended: Callable[[list[Ended]], None] = lambda _: None,
    ) -> None:
        self._database = database
        self._executor = executor
        self._on_ended = on_ended
        host = socket.gethostname()
        self.worker = leases.Worker(
            id=f"{host}-{os.getpid()}-{secrets.token_hex(3)}",
            model=model,
            model_fingerprint=fingerprint,
            host=host,
            device=executor.ready.device,
            lease_seconds=lease_seconds,
            batch_id=batch_id,
        )
        # Claiming a little ahead hides the trip to SQL, and lets jobs be claimed in groups.
        ahead = executor.ready.sizes.parallel // 2 + 1
        self.capacity = executor.ready.sizes.parallel + ahead
        self._least_share = (ahead + 1) // 2
        self.generated_tokens = 0
        self._held: dict[tuple[str, int], Claim] = {}
        self._changed = threading.Condition()
        # A renewal must not come between a claim and its entry in `_held`.
        self._claiming = threading.Lock()
        self._closing = threading.Event()
        self._failure: Exception | None = None
        self._finished: SimpleQueue[list[Outcome] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._guard, args=(work,), daemon=True)
            for work in (self._take_reports, self._commit_outcomes, self._keep_lease)
        ]

    def __enter__(self) -> Self:
        leases.renew(self._database, self.worker, ())
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Store what has ended, and hand the rest back."""
        self._closing.set()
        self._executor.close()
        for thread in self._threads:
            thread.join()
        with self._claiming:
            self._let_go(list(self._held))
            leases.give_up(self._database, self.worker)

    @property
    def has_room(self) -> bool:
        return self.capacity - len(self._held) >= self._least_share

    def check(self) -> None:
        """Raise what stopped one of the threads."""
        if self._failure:
            raise self._failure

    def wait_for_room(self, timeout: float | None = None) -> bool:
        """False on a timeout, and once the feed is closing."""
        with self._changed:
            self._changed.wait_for(lambda: self.has_room or self._closing.is_set(), timeout)
        return self.has_room and not self._closing.is_set()

    def wait_for_change(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait(timeout)

    def sees_work(self) -> bool:
        return claims.any_claimable(self._database, self.worker)

    def claim(self) -> Claim:
        """Claim as many jobs as there is room for, and feed them in."""
        with self._claiming:
            room = 0 if self._closing.is_set() else self.capacity - len(self._held)
            assignments = claims.claim(self._database, self.worker, room) if room else []
            claim = Claim(len(assignments))
            self._held.update({(job.job_id, job.attempt): claim for job in assignments})
        if assignments:
            self._executor.submit(assignments)
        return claim

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._failure = self._failure or error

    def _take_reports(self) -> None:
        try:
            while report := self._executor.receive():
                self.generated_tokens += report.generated_tokens
                if report.outcomes:
                    self._finished.put(report.outcomes)
        finally:
            self._finished.put(None)

    def _commit_outcomes(self) -> None:
        """Whatever ends during one commit goes into the next, together."""
        while True:
            reports = [self._finished.get()]
            while not self._finished.empty():
                reports.append(self._finished.get())
            if group := [outcome for report in reports for outcome in report or ()]:
                ended = self._record(group)
                self._let_go([(outcome.job_id, outcome.attempt) for outcome in group])
                self._on_ended(ended)
            if reports[-1] is None:
                return

    def _record(self, group: list[Outcome]) -> list[Ended]:
        while True:
            try:
                return outcomes.record(self._database, group)
            except DatabaseError as error:
                if self._closing.is_set():
                    raise
                logger.warning("%s; holding %d results", error, len(group))
                self._closing.wait(_RETRY_SECONDS)

    def _let_go(self, keys: list[tuple[str, int]]) -> None:
        with self._changed:
            for key in keys:
                self._held.pop(key).count_down()
            self._changed.notify_all()

    def _keep_lease(self) -> None:
        while True:
            try:
                with self._claiming:
                    known = [job_id for job_id, _ in list(self._held)]
                    leases.renew(self._database, self.worker, known)
                if requeued := leases.revoke_expired(self._database):
                    logger.warning("requeued %d jobs of workers that fell silent", requeued)
            except DatabaseError as error:
                logger.warning("%s; the lease was not renewed", error)
            if self._closing.wait(self.worker.lease_seconds / _RENEWALS_PER_LEASE):
                return
