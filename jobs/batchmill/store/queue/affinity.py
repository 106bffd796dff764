"""Leave a job to the worker that already holds its prefix."""

from bisect import bisect

from sqlalchemy import Connection, select

from batchmill.store.db.sort_key import shared_bytes, stem
from batchmill.store.db.tables import has_status, is_claimable, jobs
from batchmill.store.queue.retry_budget import is_suspect

# How far a claim looks past the head of the queue. A longer run of relatives can afford a second
# prefill of its prefix.
_WINDOW = 768
# About 64 tokens. A shorter prefix is not worth a change of order.
_WORTH_KEEPING = 256


def to_skip(connection: Connection, worker_id: str, partition_id: int, limit: int) -> list[str]:
    """The jobs that a claim of `limit` should pass over. Enough others always remain."""
    queued = (
        select(jobs.c.id, jobs.c.sort_key)
        .where(jobs.c.partition_id == partition_id, is_claimable, ~is_suspect)
        .order_by(jobs.c.sort_key, jobs.c.id)
    )
    head = connection.execute(queued.limit(1)).first()
    if head is None or (start := stem(head.sort_key, _WORTH_KEEPING)) is None:
        return []
    running = connection.execute(
        select(jobs.c.sort_key, jobs.c.worker).where(
            has_status("running"), jobs.c.partition_id == partition_id, jobs.c.sort_key >= start
        )
    ).all()
    mine = sorted(key for key, worker in running if worker == worker_id)
    theirs = sorted(key for key, worker in running if worker != worker_id)
    if not theirs:
        return []
    window = connection.execute(queued.limit(_WINDOW)).all()
    losses = [
        max(0, _closest(key, theirs) - _closest(key, mine)) // _WORTH_KEEPING for _, key in window
    ]
    chosen = set(sorted(range(len(window)), key=losses.__getitem__)[:limit])
    return [window[place].id for place in range(max(chosen, default=0)) if place not in chosen]


def _closest(key: bytes, keys: list[bytes]) -> int:
    place = bisect(keys, key)
    return max((shared_bytes(key, near) for near in keys[max(0, place - 1) : place + 1]), default=0)
