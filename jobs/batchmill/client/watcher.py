"""Wait for any number of jobs with one thread, which asks SQL about all of them at once."""

import logging
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from batchmill import broker as dispatch
from batchmill.client.patience import Deadline
from batchmill.errors import DatabaseUnavailableError
from batchmill.result import Result
from batchmill.store.db.database import Database
from batchmill.store.queue import controls
from batchmill.store.read import results

logger = logging.getLogger(__name__)

# Two looks are at least this far apart for each waiting job, but within the limit.
_PACE_SECONDS, _SLOWEST_PACE_SECONDS = 0.02, 0.5

_Waits = dict[Future[Result], Deadline]


class Watcher:
    """Its threads live only while something waits."""

    def __init__(self, database: Database, broker: dispatch.Broker) -> None:
        self._database = database
        self._broker = broker
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._new: _Waits = {}
        self._job_ids: set[str] = set()
        self._running = self._has_news = False
        self._outage: DatabaseUnavailableError | None = None

    def watch(self, job_id: str, timeout: float | None) -> Future[Result]:
        """SQL is asked at least once, even with no time. Cancel the future to stop waiting."""
        future: Future[Result] = Future()
        with self._lock:
            self._new[future] = Deadline(job_id, timeout)
            self._wake.set()
            if not self._running:
                threading.Thread(target=self._run, daemon=True).start()
                self._running = True
        return future

    def _run(self) -> None:
        waits: _Waits = {}
        done = threading.Event()
        listener = threading.Thread(target=self._listen, args=(done,), daemon=True)
        looked_at = time.monotonic()
        while True:
            with self._lock:
                self._wake.clear()
                new, self._new = self._new, {}
                if not (new or waits):
                    self._running = False
                    done.set()
                    return
            waits |= new
            self._job_ids = {deadline.subject for deadline in waits.values()}
            now = time.monotonic()
            if now >= looked_at + self._interval():
                self._has_news, looked_at = False, now
                self._look(waits, now)
            else:
                self._look(new | {f: end for f, end in waits.items() if end.at <= now}, now)
            if waits := {future: end for future, end in waits.items() if not future.done()}:
                if listener.ident is None:
                    listener.start()
                time.sleep(min(_PACE_SECONDS * (len(waits) - 1), _SLOWEST_PACE_SECONDS))
                first_end = min(end.at for end in waits.values())
                self._wake.wait(min(looked_at + self._interval(), first_end) - time.monotonic())

    def _pace(self) -> float:
        return min(_PACE_SECONDS * len(self._job_ids), _SLOWEST_PACE_SECONDS)

    def _interval(self) -> float:
        return self._pace() if self._has_news else dispatch.POLL_SECONDS

    def _listen(self, done: threading.Event) -> None:
        with self._broker.listen(dispatch.EVERY_JOB) as listener:
            while not done.is_set():
                ended = listener.wait(dispatch.POLL_SECONDS)
                if not self._has_news and (ended is None or not ended.isdisjoint(self._job_ids)):
                    self._has_news = True
                    self._wake.set()

    def _look(self, waits: _Waits, now: float) -> None:
        try:
            if waits:
                self._settle_ended(waits)
                self._outage = None
        except DatabaseUnavailableError as error:
            if self._outage is None:
                logger.warning("%s; still waiting", error)
            self._outage = error
        except Exception as error:
            for future in waits:
                _settle(future, error)
        for future, deadline in waits.items():
            if deadline.at <= now:
                _settle(future, deadline.error(self._outage))

    def _settle_ended(self, waits: _Waits) -> None:
        futures = defaultdict(list)
        for future, deadline in waits.items():
            futures[deadline.subject].append(future)
        standing = results.standing(self._database, futures)
        # Workers expire jobs too, but there may be none.
        if overdue := [job_id for job_id, state in standing.items() if state == "overdue"]:
            controls.expire_overdue(self._database, None if overdue[1:] else overdue[0])
        for job_id in futures.keys() - standing.keys():
            for future in futures[job_id]:
                _settle(future, results.no_such_job(self._database, job_id))
        ended = [job_id for job_id, state in standing.items() if state != "open"]
        for result in results.of_jobs(self._database, ended):
            for future in futures[result.job_id]:
                _settle(future, result)


def _settle(future: Future[Result], outcome: Result | Exception) -> None:
    with suppress(InvalidStateError):  # it was cancelled, or has its result
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
