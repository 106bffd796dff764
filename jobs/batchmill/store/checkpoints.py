"""The tokens and text of jobs that have not ended."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from sqlalchemy import Connection, select

from batchmill.result import Checkpoint, Outcome, Reply
from batchmill.store.among import among
from batchmill.store.database import Database, upsert
from batchmill.store.tables import checkpoints, inputs, jobs


def append(connection: Connection, new: Sequence[Checkpoint]) -> None:
    """A repeat changes nothing, so a commit whose answer was lost can be tried again."""
    rows = [
        {
            "job_id": checkpoint.job_id,
            "choice_index": 0,
            "token_start": checkpoint.token_start,
            "text_end": checkpoint.text_start + len(checkpoint.text),
            "prompt_tokens": checkpoint.prompt_tokens,
            "cached_tokens": checkpoint.cached_tokens,
            "token_ids": checkpoint.token_ids,
            "text": checkpoint.text.encode(),
        }
        for checkpoint in new
    ]
    if rows:
        connection.execute(upsert(connection, checkpoints).on_conflict_do_nothing(), rows)


def as_outcomes(connection: Connection, job_ids: Collection[str]) -> Iterator[Outcome]:
    """For each of these jobs that has checkpoints, the unfinished reply that they add up to."""
    if not job_ids:
        return
    rows = connection.execute(
        select(checkpoints, jobs.c.attempts, inputs.c.seed)
        .select_from(checkpoints.join(jobs).join(inputs))
        .where(among(checkpoints.c.job_id, job_ids))
        .order_by(checkpoints.c.job_id, checkpoints.c.token_start)
    ).all()
    for job_id, group in groupby(rows, lambda row: row.job_id):
        first, *_ = parts = list(group)
        reply = Reply(
            text=b"".join(part.text for part in parts).decode(),
            token_ids=b"".join(part.token_ids for part in parts),
            finish_reason=None,
            stop_cause=None,
            seed=first.seed,
        )
        yield Outcome(job_id, first.attempts, (reply,), first.prompt_tokens, first.cached_tokens)


def text_after(database: Database, job_id: str, offset: int) -> tuple[str, int]:
    """The checkpointed text past `offset` characters, and the job's restarts at that moment."""
    unread = (checkpoints.c.job_id == jobs.c.id) & (checkpoints.c.text_end > offset)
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
