"""Waiting as a generator of pauses, so that threads and event loops share one logic."""

import logging
import math
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from batchmill.errors import DatabaseUnavailableError
from batchmill.store.db.database import Database
from batchmill.store.queue import controls

logger = logging.getLogger(__name__)

T = TypeVar("T")

_EXPIRY_SECONDS = 1


class Pause(NamedTuple):
    """Nothing is new. Whoever drives the generator should wait, but no longer than this."""

    at_most: float


class Deadline:
    def __init__(self, subject: str, timeout: float | None) -> None:
        self.subject = subject
        self._timeout = timeout
        self.at = math.inf if timeout is None else time.monotonic() + timeout

    def error(self, outage: Exception | None) -> TimeoutError:
        error = TimeoutError(f"{self.subject} has not ended after {self._timeout} s")
        error.__cause__ = outage
        return error


class Patience:
    """Asks SQL until it has an answer, through a restart of the database if need be."""

    def __init__(self, database: Database, batch_or_job: str | None, timeout: float | None) -> None:
        self._database = database
        self._subject = batch_or_job
        self._deadline = Deadline(batch_or_job or "another job", timeout)
        self._next_expiry = 0.0
        self.outage: DatabaseUnavailableError | None = None

    def until(self, ask: Callable[[], T | None]) -> Generator[Pause, None, T]:
        while True:
            try:
                self._expire_overdue()
                answer, self.outage = ask(), None
                if answer is not None:
                    return answer
            except DatabaseUnavailableError as error:
                if self.outage is None:
                    logger.warning("%s; still waiting", error)
                self.outage = error
            if (left := self._deadline.at - time.monotonic()) <= 0:
                raise self._deadline.error(self.outage)
            yield Pause(left)

    def _expire_overdue(self) -> None:
        """Workers do this too, but there may be none."""
        if time.monotonic() >= self._next_expiry:
            controls.expire_overdue(self._database, self._subject)
            self._next_expiry = time.monotonic() + _EXPIRY_SECONDS
