"""What a batch's replies and failures were like. Unlike `progress`, this reads every job."""

from collections import Counter
from typing import NamedTuple

from sqlalchemy import func, select

from batchmill.store.db import ids
from batchmill.store.db.database import Database
from batchmill.store.db.tables import choices, has_status, jobs


class Failures(NamedTuple):
    code: str
    jobs: int
    first_job_id: str


class Statistics(NamedTuple):
    lengths: Counter[int]
    """The number of finished replies of each length in tokens."""
    longest: dict[str, int]
    """For each stop cause."""
    stop_causes: Counter[str]
    failures: list[Failures]


def of_batch(database: Database, batch_id: str) -> Statistics:
    kind = choices.c.stop_cause, choices.c.completion_tokens
    replies = select(*kind, func.count()).group_by(*kind)
    replies = replies.where(ids.covered_by(choices.c.job_id, batch_id), kind[0].is_not(None))
    failures = (
        select(jobs.c.error_code, func.count(), func.min(jobs.c.id))
        .where(ids.covered_by(jobs.c.id, batch_id), has_status("failed"))
        .group_by(jobs.c.error_code)
        .order_by(func.count().desc(), jobs.c.error_code)
    )
    with database.read() as connection:
        found = Statistics(
            Counter(), {}, Counter(), list(map(Failures._make, connection.execute(failures)))
        )
        for cause, length, count in connection.execute(replies):
            found.lengths[length] += count
            # A job with no tokens only scored its prompt.
            if length:
                found.stop_causes[cause] += count
                found.longest[cause] = max(length, found.longest.get(cause, 0))
    return found


def by_fingerprint(database: Database, batch_id: str) -> dict[str, int]:
    """How many of the batch's jobs each one has finished."""
    query = (
        select(jobs.c.model_fingerprint, func.count())
        .where(ids.covered_by(jobs.c.id, batch_id), has_status("succeeded"))
        .group_by(jobs.c.model_fingerprint)
    )
    with database.read() as connection:
        return dict(connection.execute(query).all())
