"""The producer's interface: store jobs, and find them again."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, Self

from batchmill.broker import EVERY_JOB
from batchmill.client.connections import Link
from batchmill.client.handles import Batch, Job
from batchmill.client.patience import Patience, Pause
from batchmill.errors import InputError
from batchmill.request import RequestLike, check_defaults, parse_each, parse_request
from batchmill.result import Result
from batchmill.settings import load_settings
from batchmill.store.read import progress, results
from batchmill.store.read.records import result_of
from batchmill.store.submit import submissions
from batchmill.store.submit.spool import Spool, reply_classes_of
from batchmill.store.submit.submissions import Terms


class Client:
    """Connects on first use. The URLs default to the `BATCHMILL_*` variables."""

    def __init__(self, database_url: str | None = None, broker_url: str | None = None) -> None:
        self._link = Link(load_settings(database_url=database_url, broker_url=broker_url))
        self._database = self._link.database

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def enqueue(
        self,
        request: RequestLike | None = None,
        /,
        *,
        model: str | None = None,
        priority: int = 0,
        deadline: datetime | timedelta | None = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Job:
        """Store one job. A string is one user message; `fields` fill what it leaves unset."""
        parsed = parse_request({} if request is None else request, model=model, defaults=fields)
        job_id = submissions.add_job(
            self._database, parsed, Terms(priority, deadline), idempotency_key
        )
        self._link.wake_workers([str(parsed.model)])
        return Job(self._link, job_id, reply_classes_of(parsed))

    def submit(
        self,
        requests: Iterable[RequestLike],
        *,
        model: str | None = None,
        name: str | None = None,
        priority: int = 0,
        deadline: datetime | timedelta | None = None,
        idempotency_key: str | None = None,
        **defaults: Any,
    ) -> Batch:
        """Store a batch, whole or not at all.

        `model` overrides the requests' own; `defaults` fill the fields that they leave unset.
        """
        terms = Terms(priority, deadline)
        defaults = check_defaults({**defaults, "model": model})
        with Spool() as spool:
            parse_each(requests, spool.add, model=model, defaults=defaults)
            return self._submit_spool(spool, name, terms, idempotency_key)

    def job(self, job_id: str) -> Job:
        results.check_job(self._database, job_id)
        return Job(self._link, job_id)

    def batch(self, id_or_name: str) -> Batch:
        return Batch(self._link, progress.find_batch(self._database, id_or_name))

    def completions(
        self, after: int = 0, *, wait: float | None = 0
    ) -> Iterator[tuple[int, Result]]:
        """Yield a cursor and the result for each job that has ended since the cursor `after`.

        It stops when none has come for `wait` seconds; with `None`, never.
        """
        return self._link.follow(EVERY_JOB, self._completions(after, wait))

    def _completions(self, after: int, wait: float | None) -> Iterator[tuple[int, Result] | Pause]:
        if type(after) is not int or not 0 <= after < 2**63:
            raise InputError("after: must be 0, or a cursor that `completions` gave")

        def next_page() -> list[tuple[int, Result]] | None:
            page = results.ended_after(self._database, None, after)
            return [(cursor, result_of(job)) for cursor, job in page] or None

        while True:
            patience = Patience(self._database, None, wait)
            try:
                page = yield from patience.until(next_page)
            except TimeoutError:
                if patience.outage:
                    raise patience.outage from None
                return
            yield from page
            after = page[-1][0]

    def _submit_spool(
        self, spool: Spool, name: str | None, terms: Terms, idempotency_key: str | None = None
    ) -> Batch:
        batch_id = submissions.add_batch(
            self._database, spool, name=name, terms=terms, idempotency_key=idempotency_key
        )
        self._link.wake_workers(spool.counts)
        return Batch(self._link, batch_id, spool.reply_classes)
