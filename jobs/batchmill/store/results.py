"""Read the results of jobs that have ended, a page at a time."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Row, select

from batchmill.errors import NotFoundError
from batchmill.result import Choice, Failure, Result, Usage
from batchmill.store import ids
from batchmill.store.among import among
from batchmill.store.database import Database
from batchmill.store.replies import exact_texts
from batchmill.store.tables import batches, choices, completions, has_status, inputs, jobs, lanes

# Small enough that a page of very long replies is still a few tens of megabytes.
_PAGE = 200


def check_job(database: Database, job_id: str) -> None:
    visible = (
        select(jobs.c.id)
        .select_from(jobs.join(lanes).outerjoin(batches))
        .where(jobs.c.id == job_id, batches.c.staged_until.is_(None))
    )
    with database.read() as connection:
        if not ids.is_job_id(job_id) or connection.scalar(visible) is None:
            raise NotFoundError(f"there is no job {job_id!r:.80} in {database.location}")


def of_job(database: Database, job_id: str) -> Result | None:
    """The job's result, or `None` while it is queued or running."""
    with database.read() as connection:
        found = _load(connection, [job_id])
    if not found:
        check_job(database, job_id)
    return next(iter(found), None)


def first_failed(database: Database, batch_id: str) -> Result | None:
    in_batch = ids.covered_by(jobs.c.id, batch_id)
    query = select(jobs.c.id).where(in_batch, has_status("failed")).order_by(jobs.c.id).limit(1)
    with database.read() as connection:
        return next(iter(_load(connection, connection.scalars(query).all())), None)


def fingerprint_of(database: Database, batch_id: str) -> str | None:
    """That of the model that first took one of the batch's jobs."""
    taken = ids.covered_by(jobs.c.id, batch_id) & jobs.c.model_fingerprint.is_not(None)
    with database.read() as connection:
        query = select(jobs.c.model_fingerprint).where(taken).limit(1)
        found: str | None = connection.scalar(query)
    return found


def in_input_order(database: Database, batch_id: str) -> Iterator[Result]:
    """The batch's results so far. No transaction stays open between pages."""
    job_id = completions.c.job_id
    after = ""
    while True:
        unread = ids.covered_by(job_id, batch_id, after)
        query = select(job_id).where(unread).order_by(job_id).limit(_PAGE)
        with database.read() as connection:
            job_ids = connection.scalars(query).all()
            page = _load(connection, job_ids)
        yield from page
        if len(job_ids) < _PAGE:
            return
        after = job_ids[-1]


def ended_after(database: Database, batch_id: str, cursor: int) -> tuple[list[Result], int]:
    """The batch's next results in the order in which they ended, and the cursor past them."""
    with database.read() as connection:
        rows = connection.execute(
            select(completions.c.job_id, completions.c.number)
            .where(completions.c.batch_id == batch_id, completions.c.number > cursor)
            .order_by(completions.c.number)
            .limit(_PAGE)
        ).all()
        return _load(connection, [row.job_id for row in rows]), rows[-1].number if rows else cursor


def _load(connection: Connection, job_ids: Sequence[str]) -> list[Result]:
    if not job_ids:
        return []
    job_query = (
        select(
            jobs,
            lanes.c.batch_id,
            lanes.c.model,
            *inputs.c["custom_id", "endpoint", "metadata", "schema_key"],
        )
        .select_from(jobs.join(lanes).join(inputs))
        .where(among(jobs.c.id, job_ids), jobs.c.finished_at.is_not(None))
    )
    found = {row.id: row for row in connection.execute(job_query)}
    if not found:
        return []
    choice_query = (
        select(*(column for column in choices.c if column.name not in ("token_ids", "scores")))
        .where(among(choices.c.job_id, found))
        .order_by(choices.c.job_id, choices.c.choice_index)
    )
    choices_of = defaultdict(list)
    for row in connection.execute(choice_query):
        choices_of[row.job_id].append(row)
    return [_result(found[job_id], choices_of[job_id]) for job_id in job_ids if job_id in found]


def _result(job: Row[*tuple[Any, ...]], choice_rows: list[Row[*tuple[Any, ...]]]) -> Result:
    usage = {name: sum(getattr(row, name) for row in choice_rows) for name in Usage.model_fields}
    return Result(
        job_id=job.id,
        batch_id=job.batch_id,
        custom_id=job.custom_id,
        endpoint=job.endpoint,
        model=job.model,
        model_fingerprint=job.model_fingerprint,
        status=job.status,
        choices=[_choice(row, job.schema_key) for row in choice_rows],
        usage=Usage(**usage),
        error=Failure(code=job.error_code, message=job.error) if job.error_code else None,
        attempts=job.attempts,
        restarts=job.restarts,
        worker=job.worker,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        metadata=job.metadata and json.loads(job.metadata),
    )


def _choice(row: Row[*tuple[Any, ...]], schema_key: str | None) -> Choice:
    text, reasoning = exact_texts(row)
    choice = Choice(
        index=row.choice_index,
        text=text,
        reasoning=reasoning,
        finish_reason=row.finish_reason,
        stop_cause=row.stop_cause,
        seed=row.seed,
        logprobs=row.logprobs and json.loads(row.logprobs),
    )
    if schema_key:
        choice._schema_key = schema_key
    return choice
