"""Hand waiting jobs to a worker."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, delete, func, or_, select, update

from batchmill.attempt import Assignment
from batchmill.store.db.clock import now
from batchmill.store.db.database import Database
from batchmill.store.db.in_array import in_array
from batchmill.store.db.tables import (
    checkpoints,
    has_status,
    inputs,
    jobs,
    partition_has_queued,
    partitions,
    workers,
)
from batchmill.store.db.tally import Tally
from batchmill.store.queue import affinity, leases
from batchmill.store.queue import checkpoints as saved
from batchmill.store.queue.leases import Worker

# A worker takes one job at a time with this many strikes, so the guilty one takes no other along.
_SUSPECT_STRIKES = leases.LOST_LEASE_BUDGET - 2
# A worker checks in twice a second, so one that has not for this long is probably dead.
_SILENT_SECONDS = 2
_NEWCOMER_SECONDS = 10


class _Partition(NamedTuple):
    id: int
    priority: int
    queued: int
    running: int


@dataclass(frozen=True, slots=True)
class Peer:
    held: int
    parallel: int
    capacity: int
    same_weights: bool
    is_new: bool
    is_silent: bool


def top_priority(database: Database, worker: Worker) -> int | None:
    """The highest priority among the jobs that wait for this worker; `None` if none do."""
    with database.read() as connection:
        top: int | None = connection.scalar(
            select(func.max(partitions.c.priority)).where(*_for(worker))
        )
    return top


def peers(database: Database, worker: Worker) -> list[Peer]:
    query = select(
        workers.c.held,
        workers.c.parallel,
        workers.c.capacity,
        workers.c.model_fingerprint == worker.model_fingerprint,
        workers.c.joined_at > now(-_NEWCOMER_SECONDS),
        workers.c.last_seen_at < now(-_SILENT_SECONDS),
    )
    with database.read() as connection:
        return [Peer(*row) for row in connection.execute(query.where(worker.peers()))]


def claim(
    database: Database, worker: Worker, limit: int, *, held: int = 0, priority: int | None = None
) -> list[Assignment]:
    """Take up to `limit` jobs for a worker that has `held`, or only ones of at least `priority`."""
    waiting = (
        select(*partitions.c[_Partition._fields])
        .where(*_for(worker), *([] if priority is None else [partitions.c.priority >= priority]))
        .order_by(partitions.c.priority.desc(), partitions.c.running, partitions.c.id)
        .limit(limit)
    )
    tally = Tally()
    job_ids: list[str] = []
    with database.write() as connection:
        leases.extend(connection, worker)
        found = list(map(_Partition._make, connection.execute(waiting)))
        others = connection.execute(_awake_peers(worker)).all()
        if others:
            limit = min(limit, _fair_share(worker, others, found, held if priority is None else 0))
        for partition_id, count in _apportion(found, limit).items():
            left = (
                affinity.better_left(connection, worker.id, partition_id, count) if others else []
            )
            if taken := _take(connection, worker, partition_id, count, left):
                tally.move(partition_id, "queued", "running", len(taken))
                job_ids += taken
        assignments = _assignments(connection, job_ids)
        tally.write(connection)
    return assignments


def _for(worker: Worker) -> list[ColumnElement[bool]]:
    mine = partitions.c.batch_id == worker.batch_id if worker.batch_id else ~partitions.c.private
    is_open = or_(partitions.c.closed_until.is_(None), partitions.c.closed_until < now())
    return [partitions.c.model == worker.model, partition_has_queued, mine, is_open]


def _awake_peers(worker: Worker) -> Select[int, int, int]:
    awake = workers.c.last_seen_at >= now(-_SILENT_SECONDS)
    return select(workers.c.held, workers.c.parallel, workers.c.capacity).where(
        worker.peers(), awake
    )


def _fair_share(
    worker: Worker, others: Sequence[Row[int, int, int]], found: list[_Partition], held: int
) -> int:
    """Leave others their part of a small batch, but no slot here empty: they may be stuck."""
    total = sum(partition.queued + partition.running for partition in found)
    capacity = worker.capacity + sum(int(peer.capacity) for peer in others)
    share = max(1, -(-total * worker.capacity // capacity) - held)
    free_elsewhere = sum(max(0, peer.parallel - peer.held) for peer in others)
    if free_elsewhere >= sum(partition.queued for partition in found):
        return min(share, max(0, worker.parallel - held))
    return share


def _apportion(found: Sequence[_Partition], limit: int) -> Counter[int]:
    """Give each place to the partition of the highest priority that has the fewest running."""
    heap = [
        (-partition.priority, partition.running, partition.id, partition.queued)
        for partition in found
    ]
    heapq.heapify(heap)
    counts: Counter[int] = Counter()
    for _ in range(min(limit, sum(partition.queued for partition in found))):
        rank, running, partition_id, queued = heapq.heappop(heap)
        counts[partition_id] += 1
        if queued > 1:
            heapq.heappush(heap, (rank, running + 1, partition_id, queued - 1))
    return counts


def _take(
    connection: Connection, worker: Worker, partition_id: int, limit: int, left: list[str]
) -> list[str]:
    rows = connection.execute(
        select(jobs.c.id, jobs.c.strikes, jobs.c.model_fingerprint)
        .where(jobs.c.partition_id == partition_id, has_status("queued"))
        .where(or_(jobs.c.deadline.is_(None), jobs.c.deadline > now()))
        .where(*([~in_array(jobs.c.id, left)] if left else []))
        .order_by(jobs.c.sort_key, jobs.c.id)
        .limit(limit)
        .with_for_update(skip_locked=True)
    ).all()
    if suspects := [row for row in rows if row.strikes >= _SUSPECT_STRIKES]:
        rows = [row for row in rows if row.strikes < _SUSPECT_STRIKES]
        rows += [] if _holds_a_suspect(connection, worker) else suspects[:1]
    if not rows:
        return []
    _restart(
        connection,
        [r.id for r in rows if r.model_fingerprint not in (None, worker.model_fingerprint)],
    )
    job_ids = [row.id for row in rows]
    connection.execute(
        update(jobs)
        .where(in_array(jobs.c.id, job_ids))
        .values(
            status="running",
            attempts=jobs.c.attempts + 1,
            progressed=False,
            worker=worker.id,
            model_fingerprint=worker.model_fingerprint,
            started_at=func.coalesce(jobs.c.started_at, now()),
        )
    )
    return job_ids


def _holds_a_suspect(connection: Connection, worker: Worker) -> bool:
    mine = select(jobs.c.id).where(jobs.c.worker == worker.id, has_status("running"))
    return connection.scalar(mine.where(jobs.c.strikes >= _SUSPECT_STRIKES).limit(1)) is not None


def _restart(connection: Connection, job_ids: list[str]) -> None:
    """Tokens that another model made are not continued."""
    if job_ids:
        drop = delete(checkpoints).where(in_array(checkpoints.c.job_id, job_ids))
        had_some = in_array(
            jobs.c.id, set(connection.scalars(drop.returning(checkpoints.c.job_id)))
        )
        connection.execute(update(jobs).where(had_some).values(restarts=jobs.c.restarts + 1))


def _assignments(connection: Connection, job_ids: list[str]) -> list[Assignment]:
    if not job_ids:
        return []
    rows = connection.execute(
        select(
            *jobs.c["id", "attempts", "created_at", "budget"],
            *inputs.c["body", "seed"],
            partitions.c.priority,
        )
        .select_from(jobs.join(inputs).join(partitions))
        .where(in_array(jobs.c.id, job_ids))
        .order_by(jobs.c.id)
    ).all()
    again = [row.id for row in rows if row.attempts > 1]
    so_far = {outcome.job_id: outcome for outcome in saved.as_outcomes(connection, again)}
    assignments = []
    for r in rows:
        job = Assignment(r.id, r.attempts, r.body, r.seed, r.priority, r.created_at, r.budget)
        if earlier := so_far.get(r.id):
            job = replace(job, saved=earlier.replies, cached_tokens=earlier.cached_tokens)
        assignments.append(job)
    return assignments
