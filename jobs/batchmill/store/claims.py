"""Hand waiting jobs to a worker."""

from sqlalchemy import Connection, Select, func, select, update

from batchmill.request import Assignment
from batchmill.store import leases
from batchmill.store.clock import now
from batchmill.store.database import Database
from batchmill.store.leases import Worker
from batchmill.store.tables import has_status, inputs, jobs, lane_has_queued, lanes
from batchmill.store.tally import Tally


def any_claimable(database: Database, worker: Worker) -> bool:
    with database.read() as connection:
        return connection.scalar(_waiting_lanes(worker).limit(1)) is not None


def claim(database: Database, worker: Worker, limit: int) -> list[Assignment]:
    """Take up to `limit` jobs: by priority, then from the lane with the fewest running."""
    order = (lanes.c.priority.desc(), lanes.c.running, lanes.c.id)
    claimed: list[Assignment] = []
    tally = Tally()
    with database.write() as connection:
        leases.extend(connection, worker)
        for lane_id in connection.scalars(
            _waiting_lanes(worker).order_by(*order).limit(limit)
        ).all():
            if taken := _take(connection, worker, lane_id, limit - len(claimed)):
                tally.move(lane_id, "queued", "running", len(taken))
                claimed += taken
            if len(claimed) == limit:
                break
        tally.write(connection)
    return claimed


def _waiting_lanes(worker: Worker) -> Select[int]:
    query = select(lanes.c.id).where(lanes.c.model == worker.model, lane_has_queued)
    return query.where(lanes.c.batch_id == worker.batch_id) if worker.batch_id else query


def _take(connection: Connection, worker: Worker, lane_id: int, limit: int) -> list[Assignment]:
    job_ids = connection.scalars(
        select(jobs.c.id)
        .where(jobs.c.lane_id == lane_id, has_status("queued"))
        .order_by(jobs.c.sort_key, jobs.c.id)
        .limit(limit)
        .with_for_update(skip_locked=True)
    ).all()
    if not job_ids:
        return []
    connection.execute(
        update(jobs)
        .where(jobs.c.id.in_(job_ids))
        .values(
            status="running",
            attempts=jobs.c.attempts + 1,
            worker=worker.id,
            model_fingerprint=worker.model_fingerprint,
            started_at=func.coalesce(jobs.c.started_at, now()),
        )
    )
    rows = connection.execute(
        select(jobs.c.id, jobs.c.attempts, inputs.c.body, inputs.c.seed)
        .join_from(jobs, inputs)
        .where(jobs.c.id.in_(job_ids))
        .order_by(jobs.c.id)
    )
    return [Assignment(*row) for row in rows]
