"""The one way to wait: a thread asks SQL for every waiting caller, and answers through futures."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from batchmill.errors import BatchmillError, DatabaseUnavailableError
from batchmill.store.db.database import Database

if TYPE_CHECKING:
    from batchmill.broker import Broker

logger = logging.getLogger(__name__)

T = TypeVar("T")
Ask = Callable[[Database, list[str]], dict[str, T | Exception]]
"""Is given subjects, and returns the answers of those that have one by now."""

ANY_JOB = "any job"
# How often SQL is asked when Redis announces nothing.
POLL_SECONDS = 1.0
# The more waits share a query, the longer the pause before the next, up to a limit.
_PAUSE_PER_WAIT_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5


@dataclass
class Wait(Generic[T]):
    subject: str
    """A job's or batch's id, or `ANY_JOB`. When Redis announces it, SQL is asked at once."""
    ask: Ask[T]
    """Waits with the same function share one call of it."""
    timeout: float | None
    since: float = field(default_factory=time.monotonic)
    on_timeout: T | None = None
    """An answer in place of `TimeoutError`. During an outage, the database's error is raised."""
    reasons: Callable[[], list[str]] = list
    """Why the subject does not advance, for the `TimeoutError`."""
    future: Future[T] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.deadline = math.inf if self.timeout is None else self.since + self.timeout

    def settle(self, outcome: T | Exception) -> None:
        with suppress(InvalidStateError):  # it was cancelled, or has its answer
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)

    def time_out(self, outage: Exception | None) -> None:
        if self.future.done():
            return
        parts = [f"{self.subject} has not ended after {self.timeout} s"]
        with suppress(BatchmillError):
            parts += [] if outage else self.reasons()
        error = TimeoutError("; ".join(parts))
        error.__cause__ = outage
        self.settle(error if self.on_timeout is None else outage or self.on_timeout)


class Poller:
    """Has one thread for SQL and one for Redis. Both end within two seconds of the last wait."""

    def __init__(self, database: Database, broker: "Broker") -> None:
        self._database = database
        self._broker = broker
        self._outage: DatabaseUnavailableError | None = None
        self._wake = threading.Event()
        self._lock = threading.Lock()  # guards the three below
        self._waits: list[Wait[Any]] = []
        self._due: set[str] = set()
        self._running = False

    def add(self, wait: Wait[T]) -> Future[T]:
        """SQL is asked at least once, even with no time. Cancel the future to stop waiting."""
        with self._lock:
            if not self._running:
                threading.Thread(target=self._poll, name="batchmill-poll", daemon=True).start()
                self._running = True
            self._waits.append(wait)
            self._due.add(wait.subject)
        self._wake.set()
        return wait.future

    def _poll(self) -> None:
        stop = threading.Event()
        listener = threading.Thread(None, self._listen, "batchmill-listen", [stop], daemon=True)
        ask_all_at = time.monotonic() + POLL_SECONDS
        while True:
            self._wake.clear()
            now = time.monotonic()
            if ask_all := now >= ask_all_at:
                ask_all_at = now + POLL_SECONDS
            with self._lock:
                self._waits = [wait for wait in self._waits if not wait.future.done()]
                waits, due, self._due = self._waits.copy(), self._due, set()
                # Not sooner: the next page of a stream would start both threads anew.
                if ask_all and not waits:
                    self._running = False
                    stop.set()
                    return
            self._ask([w for w in waits if ask_all or w.subject in due or w.deadline <= now])
            for wait in waits:
                if wait.deadline <= now:
                    wait.time_out(self._outage)
            waits = [wait for wait in waits if not wait.future.done()]
            if waits and listener.ident is None:
                listener.start()
            sharing = len(waits) - len({wait.ask for wait in waits})
            time.sleep(min(sharing * _PAUSE_PER_WAIT_SECONDS, _LONGEST_PAUSE_SECONDS))
            self._wake.wait(min([ask_all_at, *(w.deadline for w in waits)]) - time.monotonic())

    def _ask(self, waits: list[Wait[Any]]) -> None:
        groups = defaultdict(list)
        for wait in waits:
            groups[wait.ask].append(wait)
        for ask, group in groups.items():
            subjects = list({wait.subject for wait in group})
            try:
                answers, self._outage = ask(self._database, subjects), None
            except DatabaseUnavailableError as error:
                if self._outage is None:
                    logger.warning("%s; still waiting", error)
                self._outage = error
                return  # each of the others could take seconds to fail the same way
            except Exception as error:
                answers = dict.fromkeys(subjects, error)
            for wait in group:
                if wait.subject in answers:
                    wait.settle(answers[wait.subject])

    def _listen(self, stop: threading.Event) -> None:
        with self._broker.listen() as listener:
            while not stop.is_set():
                announced = listener.wait()
                with self._lock:
                    if announced is None:
                        self._due.update(wait.subject for wait in self._waits)
                    elif announced:
                        self._due.update(announced, [ANY_JOB])
                    if self._due:
                        self._wake.set()
