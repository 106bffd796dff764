"""The producer's interface: store jobs, and find them again."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, Self

from batchmill.dispatch import Broker
from batchmill.handles import Batch, Job, Link
from batchmill.request import RequestLike, check_defaults, parse_each, parse_request
from batchmill.settings import load_settings
from batchmill.store import progress, results, submissions
from batchmill.store.database import Database
from batchmill.store.spool import Spool, reply_classes_of
from batchmill.store.submissions import Terms


class Client:
    """Connects on first use. The URLs default to the `BATCHMILL_*` variables."""

    def __init__(self, database_url: str | None = None, broker_url: str | None = None) -> None:
        settings = load_settings(database_url=database_url, broker_url=broker_url)
        self._database = Database(settings.database_url)
        self._link = Link(self._database, Broker(settings.broker_url))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.broker.close()
        self._database.close()

    def enqueue(
        self,
        request: RequestLike | None = None,
        /,
        *,
        model: str | None = None,
        priority: int = 0,
        deadline: datetime | timedelta | None = None,
        **fields: Any,
    ) -> Job:
        """Store one job. A string is one user message; `fields` fill what it leaves unset."""
        parsed = parse_request({} if request is None else request, model=model, defaults=fields)
        job_id = submissions.add_job(self._database, parsed, Terms(priority, deadline))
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
        **defaults: Any,
    ) -> Batch:
        """Store a batch, whole or not at all.

        `model` overrides the requests' own; `defaults` fill the fields that they leave unset.
        """
        terms = Terms(priority, deadline)
        check_defaults({**defaults, "model": model})
        with Spool() as spool:
            parse_each(requests, spool.add, model=model, defaults=defaults)
            return self._submit_spool(spool, name, terms)

    def job(self, job_id: str) -> Job:
        results.check_job(self._database, job_id)
        return Job(self._link, job_id)

    def batch(self, id_or_name: str) -> Batch:
        return Batch(self._link, progress.find_batch(self._database, id_or_name))

    def _submit_spool(self, spool: Spool, name: str | None, terms: Terms) -> Batch:
        batch_id = submissions.add_batch(self._database, spool, name=name, terms=terms)
        self._link.wake_workers(spool.counts)
        return Batch(self._link, batch_id, spool.reply_classes)
