"""Workers' leases. A worker holds its jobs for as long as it renews its one lease."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass

from sqlalchemy import ColumnElement, Connection, delete, select, update

from batchmill.attempt import AttemptKey
from batchmill.result import Failure
from batchmill.store.db.clock import now
from batchmill.store.db.database import Database, end_sessions
from batchmill.store.db.in_array import in_array
from batchmill.store.db.inserts import upsert
from batchmill.store.db.tables import has_status, jobs, workers
from batchmill.store.queue.changes import changing

# A job fails when this many leases on it are lost in a row with no progress.
LOST_LEASE_BUDGET = 5
_WORKER_LOST = Failure(
    code="worker_lost",
    message=f"{LOST_LEASE_BUDGET} workers in a row died with this job and made no progress on it",
)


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
    process: str = ""
    parallel: int = 1
    capacity: int = 1
    """The most jobs that it holds."""
    kv_size: int = 0

    def peers(self) -> ColumnElement[bool]:
        """The other workers that take the same jobs."""
        return (
            (workers.c.model == self.model)
            & (workers.c.batch_id == self.batch_id)
            & (workers.c.id != self.id)
        )


def extend(connection: Connection, worker: Worker, **figures: float) -> None:
    """Take or renew the lease. Its row stays locked, so nobody revokes it in the meantime."""
    row = asdict(worker)
    fresh = {"last_seen_at": now(), "lease_expires_at": now(row.pop("lease_seconds")), **figures}
    if not connection.execute(update(workers).filter_by(id=worker.id).values(fresh)).rowcount:
        statement = upsert(connection, workers).values(joined_at=now(), **row, **fresh)
        connection.execute(statement.on_conflict_do_nothing())


def renew(
    database: Database,
    worker: Worker,
    known: Collection[AttemptKey],
    without_slot: Collection[AttemptKey] = (),
    **figures: float,
) -> set[AttemptKey]:
    """Renew the lease. Returns those of the `known` attempts that should go on.

    Any other job in this worker's name comes from a claim whose answer was lost, and goes back.
    Should the worker die, the jobs `without_slot` will not be blamed for it.
    """
    mine = (jobs.c.worker == worker.id, has_status("running"))
    with changing(database) as change:
        extend(change.connection, worker, held=len(known), **figures)
        query = select(*jobs.c["id", "attempts", "stopping", "progressed"]).where(*mine)
        rows = {(row.id, row.attempts): row for row in change.connection.execute(query)}
        unknown = {key[0] for key in rows if key not in known}
        blameless = {key[0] for key in without_slot if key in rows and not rows[key].progressed}
        if unknown or blameless:
            locked = change.lock(in_array(jobs.c.id, unknown | blameless), *mine)
            spare = update(jobs).where(in_array(jobs.c.id, [job.id for job in locked]))
            change.connection.execute(spare.values(progressed=True))
            for job in locked:
                if job.id in unknown:
                    change.release(job)
    return {key for key, row in rows.items() if key in known and not row.stopping}


def give_up(database: Database, worker: Worker) -> None:
    """Hand back every job of a worker that is leaving, at no cost to their retry budget."""
    with changing(database) as change:
        change.connection.execute(delete(workers).where(workers.c.id == worker.id))
        for job in change.lock(jobs.c.worker == worker.id, has_status("running")):
            change.release(job)


def revoke(database: Database, is_dead: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Take their jobs from the workers whose lease ran out, or whose `process` is dead.

    Returns the ids of those jobs.
    """
    expired = workers.c.lease_expires_at < now()
    with database.read() as connection:
        rows = connection.execute(select(workers.c.id, workers.c.process, expired)).all()
        dead = [worker_id for worker_id, process, _ in rows if is_dead(process)]
        silent = [worker_id for worker_id, _, is_silent in rows if is_silent]
        end_sessions(connection, silent)
    if not silent and not dead:
        return []
    with changing(database) as change:
        query = select(workers.c.id).where(expired | workers.c.id.in_(dead))
        gone = change.connection.scalars(query.with_for_update(skip_locked=True)).all()
        change.connection.execute(delete(workers).where(workers.c.id.in_(gone)))
        lost = change.lock(in_array(jobs.c.worker, gone), has_status("running"))
        struck = in_array(jobs.c.id, [job.id for job in lost if not job.progressed])
        change.connection.execute(update(jobs).where(struck).values(strikes=jobs.c.strikes + 1))
        for job in lost:
            if job.stopping or job.progressed or job.strikes + 1 < LOST_LEASE_BUDGET:
                change.release(job)
            else:
                change.fail(job, _WORKER_LOST)
    return [job.id for job in lost]
