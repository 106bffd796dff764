"""Store jobs and wake the workers, for both clients and the command line."""

from collections.abc import Iterable, Mapping
from typing import Any

from batchmill.client.connections import Connections
from batchmill.request import (
    RequestLike,
    check_defaults,
    defaults_as_json,
    parse_each,
    parse_request,
)
from batchmill.result import Origin
from batchmill.store.submit import submissions
from batchmill.store.submit.spool import ReplyClasses, Spool, reply_classes_of
from batchmill.store.submit.submissions import Terms


def enqueue(
    connections: Connections,
    request: RequestLike | None,
    model: str | None,
    fields: Mapping[str, Any],
    terms: Terms,
    idempotency_key: str | None,
) -> tuple[str, ReplyClasses]:
    parsed = parse_request({} if request is None else request, model=model, defaults=fields)
    job_id = submissions.add_job(connections.database, parsed, terms, idempotency_key)
    connections.wake_workers([str(parsed.model)])
    return job_id, reply_classes_of(parsed)


def submit(
    connections: Connections,
    requests: Iterable[RequestLike],
    model: str | None,
    defaults: Mapping[str, Any],
    name: str | None,
    terms: Terms,
    idempotency_key: str | None,
) -> tuple[str, ReplyClasses]:
    defaults = check_defaults({**defaults, "model": model})
    with Spool() as spool:
        spool.origin = Origin(defaults=defaults_as_json(defaults))
        parse_each(requests, spool.add, model=model, defaults=defaults)
        return submit_spool(connections, spool, name, terms, idempotency_key), spool.reply_classes


def submit_spool(
    connections: Connections,
    spool: Spool,
    name: str | None,
    terms: Terms,
    idempotency_key: str | None = None,
    *,
    key: str | None = None,
) -> str:
    """Returns the batch's id. `key` is that by which `batchmill run` finds its batch again."""
    batch_id = submissions.add_batch(
        connections.database,
        spool,
        name=name,
        terms=terms,
        key=key,
        idempotency_key=idempotency_key,
    )
    if not terms.private:
        connections.wake_workers(spool.counts)
    return batch_id
