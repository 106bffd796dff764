"""The tokens and text of jobs that have not ended."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, Row, select

from batchmill.attempt import Checkpoint, Outcome, Reply, join_stretches
from batchmill.store.db.database import Database
from batchmill.store.db.in_array import in_array
from batchmill.store.db.inserts import upsert
from batchmill.store.db.replies import PLAIN_FIELDS, reply_of
from batchmill.store.db.tables import checkpoints, jobs


def append(connection: Connection, new: Sequence[Checkpoint]) -> None:
    """A repeat changes nothing, so a commit whose answer was lost can be tried again."""
    rows = [
        {
            "job_id": checkpoint.job_id,
            "choice_index": stretch.index,
            "token_start": checkpoint.token_start,
            "text_end": checkpoint.text_start + len(stretch.text),
            "prompt_tokens": checkpoint.prompt_tokens,
            "cached_tokens": checkpoint.cached_tokens,
            "text": stretch.text.encode(),
            "reasoning": None if stretch.reasoning is None else stretch.reasoning.encode(),
            **{name: getattr(stretch, name) for name in PLAIN_FIELDS},
        }
        for checkpoint in new
        for stretch in [checkpoint.stretch]
    ]
    if rows:
        connection.execute(upsert(connection, checkpoints).on_conflict_do_nothing(), rows)


def as_outcomes(connection: Connection, job_ids: Collection[str]) -> Iterator[Outcome]:
    """For each of these jobs that has checkpoints, the replies that they add up to."""
    if not job_ids:
        return
    rows = connection.execute(
        select(checkpoints, jobs.c.attempts)
        .select_from(checkpoints.join(jobs))
        .where(in_array(checkpoints.c.job_id, job_ids))
        .order_by(*checkpoints.primary_key)
    ).all()
    for job_id, group in groupby(rows, lambda row: row.job_id):
        first, *_ = parts = list(group)
        replies = join_stretches(map(_stretch, parts))
        yield Outcome(job_id, first.attempts, replies, first.prompt_tokens, first.cached_tokens)


def _stretch(row: Row[*tuple[Any, ...]]) -> Reply:
    reasoning = None if row.reasoning is None else row.reasoning.decode()
    return reply_of(row, row.text.decode(), reasoning)


def text_after(database: Database, job_id: str, offset: int) -> tuple[str, int]:
    """Choice 0's checkpointed text past `offset` characters, and the job's restarts just then."""
    own = (checkpoints.c.job_id == jobs.c.id) & (checkpoints.c.choice_index == 0)
    unread = own & (checkpoints.c.text_end > offset)
    with database.read() as connection:
        rows = connection.execute(
            select(jobs.c.restarts, checkpoints.c.text, checkpoints.c.text_end)
            .select_from(jobs.outerjoin(checkpoints, unread))
            .where(jobs.c.id == job_id)
            .order_by(checkpoints.c.token_start)
        ).all()
    if not rows or rows[-1].text is None:
        return "", rows[0].restarts if rows else 0
    text = b"".join(row.text for row in rows).decode()
    return text[offset - rows[-1].text_end :], rows[0].restarts
