"""End jobs. Result, state and counts commit together, for a whole group of jobs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, insert, select, update

from batchmill.result import Failure, Outcome
from batchmill.store.clock import now
from batchmill.store.database import Database
from batchmill.store.tables import (
    choices,
    completion_counter,
    completions,
    has_status,
    jobs,
    lanes,
)
from batchmill.store.tally import Tally

# PostgreSQL's text cannot hold NUL. On both databases, SQL shows this in its place.
NUL_STAND_IN = "\N{SYMBOL FOR NULL}"


class Ended(NamedTuple):
    job_id: str
    batch_id: str | None


def record(database: Database, outcomes: Sequence[Outcome]) -> list[Ended]:
    """Store each outcome whose attempt still holds its job; any other is refused."""
    offered = {(outcome.job_id, outcome.attempt): outcome for outcome in outcomes}
    ended: list[Ended] = []
    choice_rows: list[dict[str, Any]] = []
    by_error: dict[Failure | None, list[str]] = {}
    tally = Tally()
    with database.write() as connection:
        held = connection.execute(
            select(jobs.c.id, jobs.c.attempts, jobs.c.lane_id, lanes.c.batch_id)
            .join_from(jobs, lanes)
            .where(jobs.c.id.in_([outcome.job_id for outcome in outcomes]), has_status("running"))
            .order_by(jobs.c.id)
            .with_for_update(of=jobs)
        ).all()
        for job_id, attempt, lane_id, batch_id in held:
            if outcome := offered.get((job_id, attempt)):
                ended.append(Ended(job_id, batch_id))
                by_error.setdefault(outcome.error, []).append(job_id)
                tally.move(lane_id, "running", "failed" if outcome.error else "succeeded")
                choice_rows += _choice_rows(outcome, lane_id, tally)
        for error, job_ids in by_error.items():
            _set_ended(connection, job_ids, error)
        if choice_rows:
            connection.execute(insert(choices), choice_rows)
        tally.write(connection)
        _number(connection, ended)
    return ended


def _choice_rows(outcome: Outcome, lane_id: int, tally: Tally) -> list[dict[str, Any]]:
    rows = []
    for index, reply in enumerate(outcome.replies):
        # The prompt stands on choice 0 alone, so that a column's sum is the true total.
        usage = {
            "prompt_tokens": 0 if index else outcome.prompt_tokens,
            "cached_tokens": 0 if index else outcome.cached_tokens,
            "completion_tokens": len(reply.token_ids) // 4,
        }
        tally.add(lane_id, **usage)
        if reply.finish_reason:
            tally.add(lane_id, **{f"finish_{reply.finish_reason}": 1})
        rows.append(
            {
                "job_id": outcome.job_id,
                "choice_index": index,
                "finish_reason": reply.finish_reason,
                "stop_cause": reply.stop_cause,
                "seed": reply.seed,
                "text": reply.text.replace("\0", NUL_STAND_IN),
                "exact_text": reply.text.encode() if "\0" in reply.text else None,
                "token_ids": reply.token_ids,
                **usage,
            }
        )
    return rows


def _set_ended(connection: Connection, job_ids: list[str], error: Failure | None) -> None:
    statement = update(jobs).where(jobs.c.id.in_(job_ids)).values(finished_at=now())
    if error:
        message = error.message.replace("\0", NUL_STAND_IN)
        statement = statement.values(status="failed", error_code=error.code, error=message)
    else:
        statement = statement.values(status="succeeded")
    connection.execute(statement)


def _number(connection: Connection, ended: Sequence[Ended]) -> None:
    if not ended:
        return
    counter = completion_counter.c.last
    advance = update(completion_counter).values(last=counter + len(ended)).returning(counter)
    first = connection.execute(advance).scalar_one() - len(ended) + 1
    connection.execute(
        insert(completions),
        [{"number": number, **job._asdict()} for number, job in enumerate(ended, first)],
    )
