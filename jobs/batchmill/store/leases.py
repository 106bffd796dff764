"""Workers' leases. A worker holds its jobs for as long as it renews its one lease."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, select, update

from batchmill.store.clock import now
from batchmill.store.database import Database, upsert
from batchmill.store.tables import has_status, jobs, workers
from batchmill.store.tally import Tally


@dataclass(frozen=True, slots=True)
class Worker:
    id: str
    model: str
    model_fingerprint: str
    host: str
    device: str
    lease_seconds: float
    batch_id: str | None = None
    """The one batch that this worker takes jobs from, if it is limited to one."""


def extend(connection: Connection, worker: Worker) -> None:
    """Take or renew the lease. Its row stays locked, so nobody revokes it in the meantime."""
    times = {"last_seen_at": now(), "lease_expires_at": now(worker.lease_seconds)}
    statement = upsert(connection, workers).values(
        id=worker.id,
        model=worker.model,
        model_fingerprint=worker.model_fingerprint,
        batch_id=worker.batch_id,
        host=worker.host,
        device=worker.device,
        **times,
    )
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=times))


def renew(database: Database, worker: Worker, known: Collection[str]) -> None:
    """Renew the lease on the `known` jobs.

    Any other job in this worker's name comes from a claim whose answer was lost, and goes back.
    """
    with database.write() as connection:
        extend(connection, worker)
        _requeue(connection, (jobs.c.worker == worker.id) & jobs.c.id.not_in(known))


def give_up(database: Database, worker: Worker) -> None:
    """Hand back every job of a worker that is leaving."""
    with database.write() as connection:
        connection.execute(delete(workers).where(workers.c.id == worker.id))
        _requeue(connection, jobs.c.worker == worker.id)


def revoke_expired(database: Database) -> int:
    """Requeue the jobs of workers that fell silent. Returns how many."""
    expired = select(workers.c.id).where(workers.c.lease_expires_at < now())
    with database.write() as connection:
        silent = connection.scalars(expired.with_for_update(skip_locked=True)).all()
        if not silent:
            return 0
        connection.execute(delete(workers).where(workers.c.id.in_(silent)))
        return _requeue(connection, jobs.c.worker.in_(silent))


def _requeue(connection: Connection, which: ColumnElement[bool]) -> int:
    statement = (
        update(jobs).where(has_status("running"), which).values(status="queued", worker=None)
    )
    lane_ids = connection.scalars(statement.returning(jobs.c.lane_id)).all()
    tally = Tally()
    for lane_id in lane_ids:
        tally.move(lane_id, "running", "queued")
    tally.write(connection)
    return len(lane_ids)
