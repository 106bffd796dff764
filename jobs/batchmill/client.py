"""The producer's interface: enqueue jobs, and wait for their results."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

from batchmill.dispatch import Broker, Listener
from batchmill.errors import BrokerError, JobFailedError
from batchmill.request import RequestLike, check_defaults, parse_each, parse_request
from batchmill.result import BatchStatus, Result
from batchmill.settings import load_settings
from batchmill.store import progress, results, submissions
from batchmill.store.database import Database
from batchmill.store.spool import Spool

logger = logging.getLogger(__name__)


class Client:
    """Connects on first use. The URLs default to the `BATCHMILL_*` variables."""

    def __init__(self, database_url: str | None = None, broker_url: str | None = None) -> None:
        settings = load_settings(database_url=database_url, broker_url=broker_url)
        self._database = Database(settings.database_url)
        self._broker = Broker(settings.broker_url)
        self._warned_of_broker = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._broker.close()
        self._database.close()

    def enqueue(
        self,
        request: RequestLike | None = None,
        /,
        *,
        model: str | None = None,
        priority: int = 0,
        **fields: Any,
    ) -> "Job":
        """Store one job. A string is one user message; `fields` fill what it leaves unset."""
        parsed = parse_request({} if request is None else request, model=model, defaults=fields)
        job_id = submissions.add_job(self._database, parsed, priority)
        self._wake_workers([str(parsed.model)])
        return Job(self, job_id)

    def submit(
        self,
        requests: Iterable[RequestLike],
        *,
        model: str | None = None,
        name: str | None = None,
        priority: int = 0,
        **defaults: Any,
    ) -> "Batch":
        """Store a batch, whole or not at all.

        `model` overrides the requests' own; `defaults` fill the fields that they leave unset.
        """
        check_defaults({**defaults, "model": model})
        with Spool() as spool:
            parse_each(requests, spool.add, model=model, defaults=defaults)
            return self._submit_spool(spool, name, priority)

    def job(self, job_id: str) -> "Job":
        results.check_job(self._database, job_id)
        return Job(self, job_id)

    def batch(self, id_or_name: str) -> "Batch":
        return Batch(self, progress.find_batch(self._database, id_or_name))

    def _submit_spool(self, spool: Spool, name: str | None, priority: int) -> "Batch":
        batch_id = submissions.add_batch(self._database, spool, name=name, priority=priority)
        self._wake_workers(spool.counts)
        return Batch(self, batch_id)

    def _wake_workers(self, models: Iterable[str]) -> None:
        """The jobs are safe in SQL by now. To raise would only invite submitting them twice."""
        try:
            for model in models:
                self._broker.issue_ticket(model)
        except BrokerError as error:
            if not self._warned_of_broker:
                logger.warning("%s; the work is stored, and starts when workers reach Redis", error)
            self._warned_of_broker = True
        else:
            self._warned_of_broker = False


class Job:
    """A handle on a stored job."""

    def __init__(self, client: Client, job_id: str) -> None:
        self.id = job_id
        self._client = client

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to end.

        Raises `JobFailedError` if it did not succeed, and `TimeoutError` after `timeout` seconds,
        which leaves the job running.
        """
        deadline = _Deadline(self.id, timeout)
        with self._client._broker.listen(self.id) as listener:
            while (result := results.of_job(self._client._database, self.id)) is None:
                deadline.wait(listener)
        if result.status != "succeeded":
            raise JobFailedError(result)
        return result


class Batch:
    """A handle on a stored batch."""

    def __init__(self, client: Client, batch_id: str) -> None:
        self.id = batch_id
        self._client = client

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    def status(self) -> BatchStatus:
        return progress.of_batch(self._client._database, self.id)

    def as_completed(self, timeout: float | None = None) -> Iterator[Result]:
        """Yield every job's result once, failed ones too, in the order in which they ended.

        Raises `TimeoutError` when it would have to wait past `timeout` seconds from its start.
        """
        deadline = _Deadline(self.id, timeout)
        cursor = 0
        with self._client._broker.listen(self.id) as listener:
            while True:
                # Asked first: a batch that is done by now has all its results in place.
                done = self.status().done
                page, cursor = results.ended_after(self._client._database, self.id, cursor)
                yield from page
                if not page:
                    if done:
                        return
                    deadline.wait(listener)


class _Deadline:
    def __init__(self, subject: str, timeout: float | None) -> None:
        self._message = f"{subject} has not ended after {timeout} s"
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def wait(self, listener: Listener) -> None:
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimeoutError(self._message)
        listener.wait(left)
