"""Move jobs from SQL into the executor, and their outcomes back. `run` and `worker` share this."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Self

from batchmill.attempt import AttemptKey
from batchmill.errors import DatabaseUnavailableError
from batchmill.store.db.database import Database
from batchmill.store.queue import claims, controls, leases, removal
from batchmill.store.queue.changes import Ended
from batchmill_worker.config import WorkerConfig
from batchmill_worker.loop import liveness
from batchmill_worker.loop.activity import Activity
from batchmill_worker.loop.in_flight import Claim, Holdings
from batchmill_worker.loop.outage import Outage
from batchmill_worker.loop.recorder import Recorder
from batchmill_worker.supervision.supervisor import Supervisor

logger = logging.getLogger(__name__)

# A cancel, a deadline or an urgent job is noticed within this.
_CHECK_IN_SECONDS = 0.4
_SHARING_SECONDS = 2
# A worker that is told to stop has ten seconds in all.
_WITHDRAW_SECONDS, _FAREWELL_SECONDS = 4, 2


class Feed:
    def __init__(
        self,
        config: WorkerConfig,
        executor: Supervisor,
        *,
        batch_id: str | None = None,
        on_ended: Callable[[list[Ended]], None] = lambda _: None,
    ) -> None:
        self.executor = executor
        self.holdings = Holdings(executor.ready.sizes.parallel)
        self.activity = Activity()
        self.outage = Outage()
        self.worker = leases.Worker(
            id=liveness.new_worker_id(),
            model=config.alias,
            model_fingerprint=config.model.fingerprint,
            host=socket.gethostname(),
            device=config.device(executor.ready),
            lease_seconds=config.settings.lease_seconds,
            batch_id=batch_id,
            process=liveness.this_process(),
            parallel=self.holdings.parallel,
            capacity=self.holdings.capacity,
            kv_size=executor.ready.sizes.kv_cache,
        )
        self.database = Database(config.settings.database_url, session_name=self.worker.id)
        self._recorder = Recorder(
            self.database, self.holdings, self.activity, self.outage, on_ended
        )
        # A renewal must not come between a claim and its entry in the holdings.
        self._claiming = threading.Lock()
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._next_sharing = 0.0

    def __enter__(self) -> Self:
        while not (self._attempt(self._look_after_the_queue) and self._attempt(self._check_in)):
            pass
        self.spawn(lambda: self._recorder.collect(self.executor))
        self._committer = self.spawn(self._recorder.commit)
        # Apart, so that neither a blocked renewal nor a long sweep holds up a revocation.
        for chore in (self._check_in, self._look_after_the_queue, self._sweep):
            self.spawn(lambda chore=chore: self._repeat(chore))  # type: ignore[misc]
        return self

    def __exit__(self, *_: object) -> None:
        """Checkpoint and hand back every job, in bounded time even if a process or server hangs."""
        self.begin_leaving()
        self.holdings.wait_until_empty(0 if self._failure else _WITHDRAW_SECONDS)
        self._stopped.set()
        self.executor.close()
        farewell = self.spawn(self._hand_back_the_rest)
        farewell.join(_FAREWELL_SECONDS)
        if farewell.is_alive():
            logger.warning("the database is not answering; other workers will recover the jobs")
        self.holdings.let_go(self.holdings.keys())

    def begin_leaving(self) -> None:
        self.holdings.close()
        self.spawn(lambda: self._withdraw(self.holdings.dismiss_all_but(0), "to stop"))

    def spawn(self, work: Callable[[], None]) -> threading.Thread:
        """Run `work` in a thread. What it raises comes out of `check`."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._failure = self._failure or error

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def sees_work(self) -> bool:
        return claims.top_priority(self.database, self.worker) is not None

    def claim(self) -> Claim:
        """Claim as many jobs as there is room for, and feed them in."""
        with self._claiming:
            room, held = self.holdings.room(), len(self.holdings)
            if not room.count:
                return Claim(0)
            jobs = claims.claim(
                self.database, self.worker, room.count, held=held, priority=room.priority
            )
            claim = self.holdings.add(jobs)
            if claim.size:
                self.executor.submit(jobs)
        self._withdraw(self.holdings.dismiss_all_but(self.holdings.capacity), "to make room")
        return claim

    def _withdraw(self, keys: list[AttemptKey], why: str) -> None:
        if keys:
            self.executor.withdraw(keys)
            self._log_jobs(f"letting go {why}", [job_id for job_id, _ in keys])

    def _log_jobs(self, event: str, job_ids: list[str]) -> None:
        """A worker's log is searched by job id. A person watching `run` has no use for them."""
        if self.worker.batch_id is None:
            logger.info("%s: %s", event, " ".join(job_ids))

    def _hand_back_the_rest(self) -> None:
        self._committer.join()
        with self._claiming:
            leases.give_up(self.database, self.worker)
        self.database.close()

    def _repeat(self, chore: Callable[[], None]) -> None:
        while not self._stopped.wait(min(_CHECK_IN_SECONDS, self.worker.lease_seconds / 4)):
            self._attempt(chore)

    def _attempt(self, chore: Callable[[], None]) -> bool:
        try:
            chore()
        except DatabaseUnavailableError as error:
            self.outage.back_off(error)
            return False
        return True

    def _check_in(self) -> None:
        """Renew the lease, and learn what has been cancelled, taken away or made urgent."""
        figures = {
            "tokens_per_second": self.activity.sample_rate(),
            "kv_used": self.activity.kv_used,
        }
        with self._claiming:
            if self._stopped.is_set():
                return
            known = self.holdings.keys()
            going_on = leases.renew(
                self.database, self.worker, known, self.holdings.without_slot, **figures
            )
        self._withdraw(self.holdings.dismiss(known - going_on), "of jobs stopped or taken away")
        waiting = claims.top_priority(self.database, self.worker)
        self.holdings.note_waiting(waiting)
        if waiting is None and len(self.holdings) > 1 and time.monotonic() >= self._next_sharing:
            self._share_with_idle_workers()

    def _share_with_idle_workers(self) -> None:
        """To move a started job costs a prefill, so only a worker that has just joined gets any."""
        holdings = self.holdings
        peers = [
            p
            for p in claims.peers(self.database, self.worker)
            if p.same_weights and not p.is_silent
        ]
        free_slots = sum(max(0, peer.parallel - peer.held) for peer in peers)
        keep = max(holdings.parallel, len(holdings) - free_slots)
        if any(peer.is_new and not peer.held for peer in peers):
            total = len(holdings) + sum(peer.held for peer in peers)
            capacity = holdings.capacity + sum(peer.capacity for peer in peers)
            keep = min(keep, -(-total * holdings.capacity // capacity))
        if surplus := self.holdings.dismiss_all_but(keep):
            self._next_sharing = time.monotonic() + _SHARING_SECONDS
            self._withdraw(surplus, "for a worker with free slots")

    def _look_after_the_queue(self) -> None:
        # After an outage every lease has run out, and its worker deserves the time to renew it.
        if self.outage.is_past(self.worker.lease_seconds) and (
            lost := leases.revoke(self.database, liveness.is_dead)
        ):
            self._log_jobs("recovered from workers that are gone", lost)

    def _sweep(self) -> None:
        controls.expire_overdue(self.database)
        removal.sweep(self.database)
