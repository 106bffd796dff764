"""Handles on stored jobs and batches."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from batchmill.client.connections import Link
from batchmill.client.patience import Patience, Pause
from batchmill.errors import JobFailedError, JobRestartedError
from batchmill.exports.flat import FlatTable
from batchmill.record import Records
from batchmill.result import BatchStatus, Result
from batchmill.store.queue import checkpoints, controls, removal
from batchmill.store.read import progress, results
from batchmill.store.read.records import result_of
from batchmill.store.submit.spool import ReplyClasses

if TYPE_CHECKING:
    import pyarrow


def succeeded(result: Result) -> Result:
    if result.status != "succeeded":
        raise JobFailedError(result)
    return result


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
            partitions = controls.partitions_of(self._database, self.id)
            self._link.wake_workers(
                partition.model for partition in partitions if not partition.private
            )
        return queued

    def _typed(self, result: Result) -> Result:
        for choice in result.choices if self._reply_classes else ():
            choice._reply_class = self._reply_classes.get(choice._schema_key)
        return result


class Job(_Handle):
    """A `timeout` is in seconds. When it runs out, `TimeoutError` is raised and the job goes on."""

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the job to end, in whatever way."""
        future = self._watch(timeout)
        try:
            return self._typed(future.result())
        finally:
            future.cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to succeed. Raises `JobFailedError` if it ends otherwise."""
        return succeeded(self.wait(timeout))

    def stream(self, timeout: float | None = None) -> Iterator[str]:
        """Yield choice 0's text from its start, as it is saved. The pieces join to the result's.

        Raises `JobFailedError` after the last piece of a job that did not succeed, and
        `JobRestartedError` if a worker with another model has to begin it again.
        """
        return self._link.follow(self.id, self._stream(timeout))

    def delete(self) -> None:
        """Remove a job that was enqueued alone, with its result, even while it runs."""
        removal.delete_job(self._database, self.id)

    def _watch(self, timeout: float | None) -> Future[Result]:
        return self._link.watcher.watch(self.id, timeout)

    def _stream(self, timeout: float | None) -> Iterator[str | Pause]:
        offset = restarts_seen = 0

        def news() -> tuple[str, int, Result | None] | None:
            if result := results.of_job(self._database, self.id):
                return (result.text or "")[offset:], result.restarts, result
            text, restarts = checkpoints.text_after(self._database, self.id, offset)
            return (
                (text, restarts, None) if text or (offset and restarts != restarts_seen) else None
            )

        patience, result = Patience(self._database, self.id, timeout), None
        while result is None:
            text, restarts, result = yield from patience.until(news)
            if offset and restarts != restarts_seen:
                raise JobRestartedError(f"{self.id} began again under another model")
            offset, restarts_seen = offset + len(text), restarts
            if text:
                yield text
        succeeded(result)


class Batch(_Handle):
    """A `timeout` is in seconds. When it runs out, `TimeoutError` is raised and the jobs go on."""

    def status(self) -> BatchStatus:
        controls.expire_overdue(self._database, self.id)
        return self._counts()

    def wait(self, timeout: float | None = None) -> BatchStatus:
        """Wait until every job has ended."""
        (status,) = self._link.follow(self.id, self._wait(timeout))
        return status

    def as_completed(self, timeout: float | None = None) -> Iterator[Result]:
        """Yield each job's result, failed ones too, in the order in which they ended."""
        return self._link.follow(self.id, self._as_completed(timeout))

    def to_arrow(self) -> "pyarrow.Table":
        """The jobs that have ended, as flat rows in input order. Call `wait` first for them all."""
        from batchmill.exports.arrow_output import to_table

        self._counts()  # which raises if the batch is gone
        table = FlatTable(results.layout_of(self._database, self.id))
        ended = results.in_input_order(self._database, self.id, with_rows=True)
        return to_table(table, table.rows(ended))

    def delete(self) -> None:
        """Remove the batch with all its requests and results, even while it runs."""
        removal.delete_batch(self._database, self.id)

    def _counts(self) -> BatchStatus:
        return progress.of_batch(self._database, self.id)

    def _wait(self, timeout: float | None) -> Iterator[BatchStatus | Pause]:
        patience = Patience(self._database, self.id, timeout)
        yield (yield from patience.until(lambda: s if (s := self._counts()).done else None))

    def _as_completed(self, timeout: float | None) -> Iterator[Result | Pause]:
        for step in self._ended(timeout):
            yield step if isinstance(step, Pause) else self._typed(result_of(step))

    def _ended(
        self, timeout: float | None, *, with_rows: bool = False
    ) -> Iterator[Records | Pause]:
        patience, cursor = Patience(self._database, self.id, timeout), 0

        def next_page() -> list[tuple[int, Records]] | None:
            # Asked first: a batch that is done by now has all its results in place.
            done = self._counts().done
            page = results.ended_after(self._database, self.id, cursor, with_rows=with_rows)
            return page if page or done else None

        while page := (yield from patience.until(next_page)):
            yield from (item for _, item in page)
            cursor = page[-1][0]
