"""Handles on stored jobs and batches."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from batchmill.dispatch import Broker, Listener
from batchmill.errors import (
    BrokerError,
    DatabaseUnavailableError,
    JobFailedError,
    JobRestartedError,
)
from batchmill.result import BatchStatus, Result
from batchmill.store import checkpoints, controls, progress, removal, results
from batchmill.store.database import Database
from batchmill.store.spool import ReplyClasses

logger = logging.getLogger(__name__)

T = TypeVar("T")

_EXPIRY_SECONDS = 1


class Link:
    """One client's database and broker, which its handles share."""

    def __init__(self, database: Database, broker: Broker) -> None:
        self.database = database
        self.broker = broker
        self._warned_of_broker = False

    def wake_workers(self, models: Iterable[str]) -> None:
        """The jobs are safe in SQL by now. To raise would only invite submitting them twice."""
        try:
            for model in models:
                self.broker.issue_ticket(model)
        except BrokerError as error:
            if not self._warned_of_broker:
                logger.warning("%s; the work is stored, and starts when workers reach Redis", error)
            self._warned_of_broker = True
        else:
            self._warned_of_broker = False


class _Wait:
    """Asks SQL until it has an answer, through a restart of the database if need be."""

    def __init__(
        self, database: Database, listener: Listener, subject: str, timeout: float | None
    ) -> None:
        self._database = database
        self._subject = subject
        self._next_expiry = 0.0
        self._listener = listener
        self._message = f"{subject} has not ended after {timeout} s"
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def until(self, ask: Callable[[], T | None]) -> T:
        outage = None
        while True:
            try:
                self._expire_overdue()
                if (answer := ask()) is not None:
                    return answer
                outage = None
            except DatabaseUnavailableError as error:
                if outage is None:
                    logger.warning("%s; still waiting", error)
                outage = error
            if (left := self._end - time.monotonic()) <= 0:
                raise TimeoutError(self._message) from outage
            self._listener.wait(left)

    def _expire_overdue(self) -> None:
        """Workers do this too, but there may be none."""
        if time.monotonic() >= self._next_expiry:
            controls.expire_overdue(self._database, self._subject)
            self._next_expiry = time.monotonic() + _EXPIRY_SECONDS


class _Handle:
    def __init__(self, link: Link, id: str, reply_classes: ReplyClasses | None = None) -> None:
        self.id = id
        self._link = link
        self._database = link.database
        self._reply_classes = reply_classes or {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    def cancel(self) -> int:
        """Stop what has not ended, and return how many jobs that is.

        A running job stops a moment later, and keeps its text and usage so far.
        """
        return controls.cancel(self._database, self.id)

    def retry(self) -> int:
        """Queue again what failed, was cancelled or expired, and return how many jobs that is.

        Each goes on from the tokens that it has, with no deadline.
        """
        return self._announce(controls.retry(self._database, self.id))

    def extend(self, max_tokens: int | None = None) -> int:
        """Continue what ended on `max_tokens` or `context`, and return how many jobs that is.

        `max_tokens` is each choice's new total. `None` lifts the budget.
        """
        return self._announce(controls.extend(self._database, self.id, max_tokens))

    def _announce(self, queued: int) -> int:
        if queued:
            lanes = controls.lanes_of(self._database, self.id)
            self._link.wake_workers(lane.model for lane in lanes if not lane.private)
        return queued

    def _typed(self, result: Result) -> Result:
        for choice in result.choices if self._reply_classes else ():
            choice._reply_class = self._reply_classes.get(choice._schema_key)
        return result

    @contextmanager
    def _waiting(self, timeout: float | None) -> Iterator[_Wait]:
        with self._link.broker.listen(self.id) as listener:
            yield _Wait(self._database, listener, self.id, timeout)


class Job(_Handle):
    """A `timeout` is in seconds. When it runs out, `TimeoutError` is raised and the job goes on."""

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the job to end, in whatever way."""
        with self._waiting(timeout) as wait:
            return self._typed(wait.until(lambda: results.of_job(self._database, self.id)))

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to succeed. Raises `JobFailedError` if it ends otherwise."""
        result = self.wait(timeout)
        if result.status != "succeeded":
            raise JobFailedError(result)
        return result

    def stream(self, timeout: float | None = None) -> Iterator[str]:
        """Yield choice 0's text from its start, as it is saved. The pieces join to the result's.

        Raises `JobFailedError` after the last piece of a job that did not succeed, and
        `JobRestartedError` if a worker with another model has to begin it again.
        """
        offset = restarts_seen = 0

        def news() -> tuple[str, int, Result | None] | None:
            if result := results.of_job(self._database, self.id):
                return (result.text or "")[offset:], result.restarts, result
            text, restarts = checkpoints.text_after(self._database, self.id, offset)
            return (
                (text, restarts, None) if text or (offset and restarts != restarts_seen) else None
            )

        with self._waiting(timeout) as wait:
            result = None
            while result is None:
                text, restarts, result = wait.until(news)
                if offset and restarts != restarts_seen:
                    raise JobRestartedError(f"{self.id} began again under another model")
                offset, restarts_seen = offset + len(text), restarts
                if text:
                    yield text
        if result.status != "succeeded":
            raise JobFailedError(result)

    def delete(self) -> None:
        """Remove a job that was enqueued alone, with its result, even while it runs."""
        removal.delete_job(self._database, self.id)


class Batch(_Handle):
    """A `timeout` is in seconds. When it runs out, `TimeoutError` is raised and the jobs go on."""

    def status(self) -> BatchStatus:
        controls.expire_overdue(self._database, self.id)
        return self._counts()

    def _counts(self) -> BatchStatus:
        return progress.of_batch(self._database, self.id)

    def wait(self, timeout: float | None = None) -> BatchStatus:
        """Wait until every job has ended."""
        with self._waiting(timeout) as wait:
            return wait.until(lambda: status if (status := self._counts()).done else None)

    def as_completed(self, timeout: float | None = None) -> Iterator[Result]:
        """Yield each job's result, failed ones too, in the order in which they ended."""
        cursor = 0

        def next_page() -> list[Result] | None:
            nonlocal cursor
            # Asked first: a batch that is done by now has all its results in place.
            done = self._counts().done
            page, cursor = results.ended_after(self._database, self.id, cursor)
            return page if page or done else None

        with self._waiting(timeout) as wait:
            while page := wait.until(next_page):
                yield from map(self._typed, page)

    def delete(self) -> None:
        """Remove the batch with all its requests and results, even while it runs."""
        removal.delete_batch(self._database, self.id)
