"""Cancel, expire and retry jobs. A large batch takes many short transactions."""

from collections.abc import Callable, Iterator

from sqlalchemy import ColumnElement, delete, select, update

from batchmill.result import Checkpoint
from batchmill.store import checkpoints as saved
from batchmill.store import ids
from batchmill.store.among import among
from batchmill.store.changes import Change, Locked, changing
from batchmill.store.clock import now
from batchmill.store.database import Database
from batchmill.store.tables import batches, choices, completions, has_status, jobs, lanes

_GROUP = 1000
_CLOSED_SECONDS = 5
_open = jobs.c.finished_at.is_(None) & jobs.c.stopping.is_(None)


def cancel(database: Database, batch_or_job: str) -> int:
    """Returns how many jobs had not ended."""

    count = 0
    # The running ones go first: in a large batch, the others take a while.
    for which in (_open & has_status("running"), _open):
        _close_lanes(database, batch_or_job, _CLOSED_SECONDS)
        for stopped in _each_group(database, batch_or_job, which, _stop):
            _close_lanes(database, batch_or_job, _CLOSED_SECONDS)
            count += stopped
    _close_lanes(database, batch_or_job, -1)
    return count


def retry(database: Database, batch_or_job: str) -> int:
    """Queue the jobs that ended without succeeding. Returns how many."""
    unsuccessful = jobs.c.finished_at.is_not(None) & (jobs.c.status != "succeeded")
    return sum(_each_group(database, batch_or_job, unsuccessful, _reopen))


def models_of(database: Database, batch_or_job: str) -> list[str]:
    its_lane = select(jobs.c.lane_id).where(jobs.c.id == batch_or_job).scalar_subquery()
    query = select(lanes.c.model).where(
        (lanes.c.batch_id == batch_or_job) | (lanes.c.id == its_lane)
    )
    with database.read() as connection:
        return list(connection.scalars(query))


def expire_overdue(database: Database, batch_or_job: str | None = None) -> None:
    """Stop the jobs whose deadline has passed, or just these. Writes only if there is one."""
    if batch_or_job is None:
        staged = select(lanes.c.id).join(batches).where(batches.c.staged_until.is_not(None))
        scope: ColumnElement[bool] = jobs.c.lane_id.not_in(staged.correlate(None))
    elif ids.is_job_id(batch_or_job):
        scope = jobs.c.id == batch_or_job
    else:
        # `+ 0` leaves only the index of deadlines, so a poll never walks the whole batch.
        its_lanes = select(lanes.c.id).filter_by(batch_id=batch_or_job)
        scope = (jobs.c.lane_id + 0).in_(its_lanes.correlate(None))
    overdue = (jobs.c.deadline <= now(), _open, scope)
    with database.read() as connection:
        more = connection.scalar(select(jobs.c.id).where(*overdue).limit(1)) is not None
    while more:
        with changing(database) as change:
            group = change.lock(*overdue, limit=_GROUP, wait=False)
            for job in group:
                change.stop(job, "expired")
        more = len(group) == _GROUP


def _each_group(
    database: Database,
    batch_or_job: str,
    which: ColumnElement[bool],
    act: Callable[[Change, list[Locked]], None],
) -> Iterator[int]:
    """Yields the size of each group, once it is committed."""
    after = ""
    while True:
        with changing(database) as change:
            group = change.lock(ids.covered_by(jobs.c.id, batch_or_job, after), which, limit=_GROUP)
            if not group:
                return
            act(change, group)
        after = group[-1].id
        yield len(group)


def _close_lanes(database: Database, batch_id: str, seconds: float) -> None:
    with database.write() as connection:
        its_lanes = select(lanes.c.id).filter_by(batch_id=batch_id).order_by(lanes.c.id)
        for lane_id in connection.scalars(its_lanes).all():
            connection.execute(
                update(lanes).filter_by(id=lane_id).values(closed_until=now(seconds))
            )


def _stop(change: Change, group: list[Locked]) -> None:
    for job in group:
        change.stop(job, "cancelled")


def _reopen(change: Change, group: list[Locked]) -> None:
    """What a job had generated becomes its checkpoint, so that no token is paid for twice."""
    lane_of = {job.id: job.lane_id for job in group}
    execute = change.connection.execute
    partial = execute(
        delete(choices).where(among(choices.c.job_id, lane_of)).returning(choices)
    ).all()
    saved.append(
        change.connection,
        [
            Checkpoint(
                job_id=row.job_id,
                attempt=0,
                token_start=0,
                token_ids=row.token_ids,
                text_start=0,
                text=row.exact_text.decode() if row.exact_text else row.text,
                prompt_tokens=row.prompt_tokens,
                cached_tokens=row.cached_tokens,
            )
            for row in partial
            if row.token_ids
        ],
    )
    for row in partial:
        usage = ("prompt_tokens", "cached_tokens", "completion_tokens")
        change.tally.add(lane_of[row.job_id], **{name: -getattr(row, name) for name in usage})
    for job in group:
        change.tally.move(job.lane_id, job.status, "queued")
    execute(delete(completions).where(among(completions.c.job_id, lane_of)))
    cleared = dict.fromkeys(["finished_at", "error", "error_code", "deadline", "worker"])
    execute(
        update(jobs).where(among(jobs.c.id, lane_of)).values(status="queued", strikes=0, **cleared)
    )
