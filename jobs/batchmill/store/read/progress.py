"""How far the work has come, from the partitions' counts, at a cost that no batch size changes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, get_args

from sqlalchemy import Connection, Row, func, select

from batchmill.errors import NotFoundError
from batchmill.result import BatchStatus, FinishReason, Status, Usage
from batchmill.store.db.clock import now
from batchmill.store.db.database import Database
from batchmill.store.db.tables import (
    batches,
    has_status,
    jobs,
    partition_has_queued,
    partitions,
    workers,
)

_published = batches.c.staged_until.is_(None)
_alive = workers.c.lease_expires_at > now()


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    id: str
    model: str
    host: str
    device: str
    running: int
    """The jobs that it holds, a few of which may wait for a free slot."""
    tokens_per_second: float
    kv_used: int
    kv_size: int
    last_seen_at: datetime


@dataclass(frozen=True, slots=True)
class Overview:
    batches: list[BatchStatus]
    """The newest batches, and every one that has jobs waiting."""
    workers: list[WorkerStatus]
    queued: dict[str, int]
    """The waiting jobs of each model, those enqueued alone included."""
    served_models: list[str]


def find_batch(database: Database, id_or_name: str) -> str:
    with database.read() as connection:
        for column in (batches.c.id, batches.c.name) if id_or_name.isprintable() else ():
            query = select(batches.c.id).where(column == id_or_name, _published)
            if batch_id := connection.scalar(query):
                return str(batch_id)
    raise NotFoundError(f"there is no batch {id_or_name!r:.80} in {database.location}")


def of_batch(database: Database, batch_id: str) -> BatchStatus:
    with database.read() as connection:
        batch = connection.execute(select(batches).filter_by(id=batch_id).where(_published)).first()
        if batch is None:
            raise NotFoundError(f"there is no batch {batch_id!r} in {database.location}")
        return _statuses(connection, [batch])[0]


def tokens_per_second(database: Database) -> Counter[str]:
    """For each batch, its share of its workers' recent speeds, going by the jobs that they hold."""
    query = (
        select(workers.c.id, workers.c.tokens_per_second, partitions.c.batch_id, func.count())
        .select_from(workers.join(jobs, jobs.c.worker == workers.c.id).join(partitions))
        .where(_alive, has_status("running"))
        .group_by(workers.c.id, workers.c.tokens_per_second, partitions.c.batch_id)
    )
    with database.read() as connection:
        rows = connection.execute(query).all()
    held: Counter[str] = Counter()
    for worker, _, _, count in rows:
        held[worker] += count
    speeds: Counter[str] = Counter()
    for worker, speed, batch_id, count in rows:
        speeds[batch_id] += speed * count / held[worker]
    return speeds


def overview(database: Database, newest: int = 20) -> Overview:
    recent = select(batches.c.id).where(_published).order_by(batches.c.id.desc()).limit(newest)
    waiting = select(partitions.c.batch_id).where(partition_has_queued)
    shown = batches.c.id.in_(recent) | batches.c.id.in_(waiting)
    running = select(func.count()).where(jobs.c.worker == workers.c.id, has_status("running"))
    worker_query = select(
        *workers.c["id", "model", "host", "device"],
        running.label("running"),
        *workers.c["tokens_per_second", "kv_used", "kv_size", "last_seen_at"],
    )
    queued = select(partitions.c.model, func.sum(partitions.c.queued)).where(partition_has_queued)
    with database.read() as connection:
        batch_rows = connection.execute(select(batches).where(shown).order_by(batches.c.id)).all()
        worker_rows = connection.execute(worker_query.where(_alive).order_by(workers.c.id)).all()
        queued_rows = connection.execute(queued.group_by(partitions.c.model)).all()
        return Overview(
            batches=_statuses(connection, batch_rows),
            workers=[WorkerStatus(**row._asdict()) for row in worker_rows],
            queued={model: int(count) for model, count in queued_rows},
            served_models=_served(connection).get(None, []),
        )


def _served(connection: Connection) -> dict[str | None, list[str]]:
    """The models of live workers: under `None`, or under the one batch they are limited to."""
    query = select(workers.c.batch_id, workers.c.model).where(_alive).distinct()
    served: dict[str | None, list[str]] = {}
    for batch_id, model in connection.execute(query.order_by(workers.c.model)):
        served.setdefault(batch_id, []).append(model)
    return served


def _statuses(connection: Connection, rows: Sequence[Row[*tuple[Any, ...]]]) -> list[BatchStatus]:
    served = _served(connection)
    partitions_of: dict[str, list[Row[*tuple[Any, ...]]]] = {row.id: [] for row in rows}
    for partition in connection.execute(
        select(partitions).where(partitions.c.batch_id.in_(partitions_of))
    ):
        partitions_of[partition.batch_id].append(partition)
    return [_status(row, partitions_of[row.id], served) for row in rows]


def _status(
    batch: Row[*tuple[Any, ...]],
    its_partitions: list[Row[*tuple[Any, ...]]],
    served: dict[str | None, list[str]],
) -> BatchStatus:
    def total(column: str) -> int:
        return sum(getattr(partition, column) for partition in its_partitions)

    counts = {status: total(status) for status in get_args(Status)}
    models = served.get(
        batch.id if any(partition.private for partition in its_partitions) else None, []
    )
    open_models = {
        partition.model for partition in its_partitions if partition.queued or partition.running
    }
    return BatchStatus(
        id=batch.id,
        name=batch.name,
        created_at=batch.created_at,
        models=sorted(partition.model for partition in its_partitions),
        total=sum(counts.values()),
        **counts,
        usage=Usage(**{name: total(name) for name in Usage.model_fields}),
        finish_reasons={reason: total(f"finish_{reason}") for reason in get_args(FinishReason)},
        unserved_models=sorted(open_models.difference(models)),
        served_models=models,
    )
