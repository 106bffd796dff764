"""Reuse of finished jobs, and the probabilities of labels."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
STATES = ["queued", "running", "succeeded", "failed", "cancelled", "expired"]
USAGE = ["prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens"]
INDEXES = {
    "ix_jobs_queued": ("lane_id, sort_key, id", "status = 'queued' AND awaits IS NULL"),
    "ix_jobs_reusable": ("reuse_key, id", "status = 'succeeded'"),
    "ix_jobs_lookup": ("lane_id, id", "status = 'queued' AND awaits = ''"),
    "ix_jobs_duplicates": ("awaits", "awaits > ''"),
    "ix_jobs_awaited": ("id", "duplicates > 0 AND finished_at IS NOT NULL"),
}


def upgrade() -> None:
    added: list[tuple[str, sa.Column[Any]]] = [
        ("jobs", sa.Column("reuse_key", sa.LargeBinary)),
        ("jobs", sa.Column("awaits", ID)),
        ("jobs", sa.Column("duplicates", sa.Integer, nullable=False, server_default="0")),
        ("jobs", sa.Column("reused_from", ID)),
        ("choices", sa.Column("probabilities", sa.Text)),
        ("lanes", sa.Column("reuse", sa.Boolean, nullable=False, server_default=sa.false())),
        ("lanes", sa.Column("has_keys", sa.Boolean, nullable=False, server_default=sa.true())),
        ("lanes", sa.Column("reused", sa.BigInteger, nullable=False, server_default="0")),
        ("lanes", sa.Column("reused_tokens", sa.BigInteger, nullable=False, server_default="0")),
    ]
    for table, column in added:
        op.add_column(table, column)
    # The first submit that reuses gives the older jobs their keys.
    op.execute("UPDATE lanes SET has_keys = false")
    op.execute("DROP INDEX ix_jobs_queued")
    for name, (columns, condition) in INDEXES.items():
        op.execute(f"CREATE INDEX {name} ON jobs ({columns}) WHERE {condition}")
    is_postgresql = op.get_bind().dialect.name == "postgresql"
    for name, query in [
        ("results", results("::jsonb" if is_postgresql else "")),
        ("batch_summary", summary("string_agg" if is_postgresql else "group_concat")),
    ]:
        # On PostgreSQL, replacing keeps the grants on a view and the users' own views over it.
        if not is_postgresql:
            op.execute(f"DROP VIEW {name}")
        op.execute(f"CREATE {'OR REPLACE' * is_postgresql} VIEW {name} AS {query}")


def results(json: str) -> str:
    usage = ", ".join(f"COALESCE(c.{name}, 0) AS {name}" for name in USAGE)
    return f"""
        SELECT j.id AS job_id, l.batch_id, i.custom_id,
               COALESCE(c.choice_index, 0) AS choice_index, l.model, j.model_fingerprint, j.status,
               c.text, c.reasoning, c.finish_reason, c.stop_cause, {usage},
               c.logprobs{json} AS logprobs, COALESCE(c.seed, i.seed) AS seed,
               j.error, j.attempts, j.worker, j.created_at, j.started_at, j.finished_at,
               i.metadata{json} AS metadata, j.restarts, j.error_code,
               j.reused_from, c.probabilities{json} AS probabilities
        FROM jobs j
        JOIN inputs i ON i.job_id = j.id
        JOIN lanes l ON l.id = j.lane_id
        LEFT JOIN batches b ON b.id = l.batch_id
        LEFT JOIN choices c ON c.job_id = j.id
        WHERE b.staged_until IS NULL
    """


def summary(join_texts: str) -> str:
    totals = {"total": " + ".join(f"l.{state}" for state in STATES)}
    totals |= {name: f"l.{name}" for name in [*STATES, *USAGE, "finish_stop", "finish_length"]}
    sums = ", ".join(f"CAST(COALESCE(sum({v}), 0) AS BIGINT) AS {n}" for n, v in totals.items())
    return f"""
        SELECT b.id AS batch_id, b.name, {join_texts}(l.model, ', ') AS model,
               max(l.priority) AS priority, {sums}, b.created_at,
               CASE WHEN sum(l.queued + l.running) = 0 THEN (
                   SELECT j.finished_at FROM completions c JOIN jobs j ON j.id = c.job_id
                   WHERE c.batch_id = b.id ORDER BY c.number DESC LIMIT 1
               ) END AS finished_at,
               CAST(COALESCE(sum(l.reused), 0) AS BIGINT) AS reused
        FROM batches b LEFT JOIN lanes l ON l.batch_id = b.id
        WHERE b.staged_until IS NULL
        GROUP BY b.id
    """
