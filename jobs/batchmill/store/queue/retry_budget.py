"""Fail a job that kills its workers, and no other job.

When a worker is lost, each of its jobs that has stored no checkpoint there gets a strike, and a
checkpoint clears them all. Even a job that waited for a slot gets one, because a job can start and
kill its worker before SQL hears that it has started. So strikes prove little, and claims narrow
the blame: a worker takes one suspect at a time, and a job on its last try runs alone.
"""

from collections import Counter
from collections.abc import Collection

from sqlalchemy import update

from batchmill.attempt import AttemptKey
from batchmill.result import Failure
from batchmill.store.db.in_array import in_array
from batchmill.store.db.tables import jobs
from batchmill.store.queue.changes import Change, Locked

MAX_STRIKES = 5
LAST_TRY_STRIKES = MAX_STRIKES - 1
SUSPECT_STRIKES = MAX_STRIKES - 2

is_suspect = jobs.c.strikes >= SUSPECT_STRIKES

_WORKER_LOST = Failure(
    code="worker_lost",
    message=f"{MAX_STRIKES} workers in a row died with this job and made no progress on it",
)


def take_back(change: Change, held: list[Locked], blamed: Collection[AttemptKey]) -> None:
    """Take jobs from their workers. The `blamed` ones may be why a process died."""
    jobs_of = Counter(job.worker for job in held)
    struck = []
    for job in held:
        gets_strike = (job.id, job.attempts) in blamed and not (job.progressed or job.stopping)
        if gets_strike and job.strikes < LAST_TRY_STRIKES:
            struck.append(job.id)
        elif gets_strike and jobs_of[job.worker] == 1:
            change.fail(job, _WORKER_LOST)
            continue
        change.release(job)
    if struck:
        strike = update(jobs).where(in_array(jobs.c.id, struck)).values(strikes=jobs.c.strikes + 1)
        change.connection.execute(strike)
