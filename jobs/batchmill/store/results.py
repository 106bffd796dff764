"""Read the results of jobs that have ended, a page at a time."""

import json
from collections import defaultdict, namedtuple
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, case, func, null, select

from batchmill.errors import NotFoundError
from batchmill.layout import Layout, implied_row
from batchmill.result import Result, Usage
from batchmill.store import ids
from batchmill.store.among import among
from batchmill.store.clock import now
from batchmill.store.database import Database
from batchmill.store.replies import exact_texts
from batchmill.store.tables import batches, choices, completions, inputs, jobs, lanes

_PAGE_JOBS, _PAGE_BYTES = 1000, 8 * 2**20
# Parsed, JSON of small values takes several times its length.
_LOGPROBS_FACTOR = 4
_USAGE = list(Usage.model_fields)
_JOB_COLUMNS = [
    *jobs.c["id", "status", "model_fingerprint", "attempts", "restarts", "worker"],
    *jobs.c["created_at", "started_at", "finished_at", "error_code", "error"],
    *lanes.c["batch_id", "model"],
    *inputs.c["custom_id", "endpoint", "metadata", "schema_key"],
]
_CHOICE_COLUMNS = [c for c in choices.c if c.name not in ("token_ids", "scores", "held_back")]
# Reading a field of a plain named tuple is several times quicker than of SQLAlchemy's rows.
_JobRow = namedtuple("_JobRow", [*(c.name for c in _JOB_COLUMNS), "prompt", "cells"])  # type: ignore[misc]
_ChoiceRow = namedtuple("_ChoiceRow", [c.name for c in _CHOICE_COLUMNS])  # type: ignore[misc]


class Answered(NamedTuple):
    cells: dict[str, Any]
    """The input row, if it was asked for."""
    result: Result


def standing(
    database: Database, job_ids: Iterable[str]
) -> dict[str, Literal["open", "overdue", "ended"]]:
    """Of those that exist."""
    state = case(
        (jobs.c.finished_at.is_not(None), "ended"),
        (jobs.c.deadline <= now(), "overdue"),
        else_="open",
    )
    query = (
        select(jobs.c.id, state)
        .select_from(jobs.join(lanes).outerjoin(batches))
        .where(among(jobs.c.id, job_ids), batches.c.staged_until.is_(None))
    )
    with database.read() as connection:
        return {row[0]: row[1] for row in connection.execute(query)}


def no_such_job(database: Database, job_id: str) -> NotFoundError:
    return NotFoundError(f"there is no job {job_id!r:.80} in {database.location}")


def check_job(database: Database, job_id: str) -> None:
    if not (ids.is_job_id(job_id) and standing(database, [job_id])):
        raise no_such_job(database, job_id)


def of_jobs(database: Database, job_ids: Sequence[str]) -> Iterator[Result]:
    """The results of those that have ended."""
    for start in range(0, len(job_ids), _PAGE_JOBS):
        with database.read() as connection:
            page = _load(connection, job_ids[start : start + _PAGE_JOBS])
        yield from (result for _, result in page)


def of_job(database: Database, job_id: str) -> Result | None:
    """The job's result, or `None` while it is queued or running."""
    found = next(of_jobs(database, [job_id]), None)
    if found is None:
        check_job(database, job_id)
    return found


def layout_of(database: Database, batch_id: str) -> Layout:
    with database.read() as connection:
        stored = connection.scalar(select(batches.c.layout).filter_by(id=batch_id))
    return Layout.model_validate_json(stored or "{}")


def fingerprint_of(database: Database, batch_id: str) -> str | None:
    """That of the model that first took one of the batch's jobs."""
    taken = ids.covered_by(jobs.c.id, batch_id) & jobs.c.model_fingerprint.is_not(None)
    with database.read() as connection:
        query = select(jobs.c.model_fingerprint).where(taken).limit(1)
        found: str | None = connection.scalar(query)
    return found


def in_input_order(
    database: Database, batch_id: str, *, with_cells: bool = False
) -> Iterator[Answered]:
    """The batch's results so far. No transaction stays open between pages."""
    job_id, after = completions.c.job_id, ""
    while True:
        unread = select(job_id).where(ids.covered_by(job_id, batch_id, after)).order_by(job_id)
        with database.read() as connection:
            job_ids = [row[0] for row in _next_page(connection, unread)]
            page = _load(connection, job_ids, with_cells)
        if not job_ids:
            return
        yield from page
        after = job_ids[-1]


def ended_after(
    database: Database, batch_id: str | None, cursor: int, *, with_cells: bool = False
) -> list[tuple[int, Answered]]:
    """The next results in the order in which they ended, each with the cursor past it."""
    job_id, number = completions.c["job_id", "number"]
    scope = [completions.c.batch_id == batch_id] if batch_id else []
    while True:
        unread = select(job_id, number).where(*scope, number > cursor).order_by(number)
        with database.read() as connection:
            numbers = {row[0]: row[1] for row in _next_page(connection, unread)}
            page = _load(connection, list(numbers), with_cells)
        # The whole page may have been retried or deleted between the two queries.
        if page or not numbers:
            return [(numbers[item.result.job_id], item) for item in page]
        cursor = max(numbers.values())


def _next_page(connection: Connection, unread: Select[*tuple[Any, ...]]) -> Iterator[Sequence[Any]]:
    """As many of these completions as fit a page, however large each is."""
    # Each database's quickest measure. SQLite reads no more rows than are taken.
    measure = func.length if connection.dialect.name == "sqlite" else func.octet_length

    def size(*columns: ColumnElement[Any]) -> Any:
        return sum(func.coalesce(measure(column), 0) for column in columns)

    asked = select(size(*inputs.c["body", "metadata", "cells"]))
    given = size(*choices.c["text", "reasoning"]) + size(choices.c.logprobs) * _LOGPROBS_FACTOR
    sized = unread.limit(_PAGE_JOBS).add_columns(
        asked.where(inputs.c.job_id == completions.c.job_id).scalar_subquery(),
        select(func.sum(given)).where(choices.c.job_id == completions.c.job_id).scalar_subquery(),
    )
    total = 0
    with connection.execute(sized) as rows:
        for row in rows:
            yield row
            if (total := total + row[-2] + (row[-1] or 0)) >= _PAGE_BYTES:
                return


def _load(
    connection: Connection, job_ids: Sequence[str], with_cells: bool = False
) -> list[Answered]:
    if not job_ids:
        return []
    job_query = (
        select(*_JOB_COLUMNS, *(inputs.c["prompt", "cells"] if with_cells else (null(), null())))
        .select_from(jobs.join(lanes).join(inputs))
        .where(among(jobs.c.id, job_ids), jobs.c.finished_at.is_not(None))
    )
    found: dict[str, Any] = {r[0]: _JobRow(*r) for r in connection.execute(job_query).all()}
    if not found:
        return []
    choice_query = (
        select(*_CHOICE_COLUMNS)
        .where(among(choices.c.job_id, found))
        .order_by(choices.c.job_id, choices.c.choice_index)
    )
    choices_of = defaultdict(list)
    for row in connection.execute(choice_query).all():
        choices_of[row[0]].append(_ChoiceRow(*row))
    page = []
    for job in filter(None, map(found.get, job_ids)):
        result = _result(job, choices_of[job.id])
        page.append(Answered(_cells(job, result) if with_cells else {}, result))
    return page


def _cells(job: Any, result: Result) -> dict[str, Any]:
    if job.cells is None:
        return implied_row(job.custom_id, job.prompt, result.metadata)
    return {**(result.metadata or {}), **_without_nan.decode(job.cells)}


_without_nan = json.JSONDecoder(parse_constant=lambda _: None)


def _result(job: Any, choice_rows: list[Any]) -> Result:
    usage: dict[str, int] = dict.fromkeys(_USAGE, 0)
    for row in choice_rows:
        for name in _USAGE:
            usage[name] += getattr(row, name)
    result = Result.model_validate(
        job._asdict()
        | {
            "job_id": job.id,
            "choices": list(map(_choice, choice_rows)),
            "usage": usage,
            "error": job.error_code and {"code": job.error_code, "message": job.error},
            "metadata": job.metadata and json.loads(job.metadata),
        }
    )
    for choice in result.choices if job.schema_key else ():
        choice._schema_key = job.schema_key
    return result


def _choice(row: Any) -> dict[str, Any]:
    fields: dict[str, Any] = row._asdict()
    fields["text"], fields["reasoning"] = exact_texts(row)
    fields["index"], fields["logprobs"] = (
        row.choice_index,
        row.logprobs and json.loads(row.logprobs),
    )
    return fields
