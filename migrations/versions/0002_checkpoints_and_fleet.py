"""Checkpoints, deadlines, the workers' figures, and `restarts` in the `results` view."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TIMESTAMP = sa.DateTime(timezone=True)


def count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


def add_columns(table: str, *columns: sa.Column[Any]) -> None:
    for column in columns:
        op.add_column(table, column)


def upgrade() -> None:
    add_columns(
        "jobs",
        sa.Column("deadline", TIMESTAMP),
        sa.Column("stopping", sa.Text),
        sa.Column("progressed", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("restarts", sa.Integer, nullable=False, server_default="0"),
    )
    add_columns(
        "lanes",
        sa.Column("private", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("closed_until", TIMESTAMP),
    )
    due = sa.text("deadline IS NOT NULL AND finished_at IS NULL")
    op.create_index(
        "ix_jobs_deadline", "jobs", ["deadline"], sqlite_where=due, postgresql_where=due
    )
    add_columns(
        "workers",
        sa.Column("joined_at", TIMESTAMP),
        sa.Column("process", sa.Text, nullable=False, server_default="unknown"),
        *map(count, ["parallel", "capacity", "held", "kv_used", "kv_size"]),
        sa.Column("tokens_per_second", sa.Float, nullable=False, server_default="0"),
    )
    op.create_table(
        "checkpoints",
        sa.Column("job_id", ID, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("choice_index", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("token_start", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("text_end", sa.BigInteger, nullable=False),
        *map(count, ["prompt_tokens", "cached_tokens"]),
        sa.Column("token_ids", sa.LargeBinary, nullable=False),
        sa.Column("text", sa.LargeBinary, nullable=False),
    )
    replace_results_view()


def replace_results_view() -> None:
    # On PostgreSQL, replacing keeps the grants on the view and the users' own views over it.
    if op.get_bind().dialect.name == "postgresql":
        create, json = "CREATE OR REPLACE", "::jsonb"
    else:
        create, json = "CREATE", ""
        op.execute("DROP VIEW results")
    usage = ", ".join(
        f"COALESCE(c.{kind}_tokens, 0) AS {kind}_tokens"
        for kind in ("prompt", "cached", "completion", "reasoning")
    )
    op.execute(f"""
        {create} VIEW results AS
        SELECT j.id AS job_id, l.batch_id, i.custom_id,
               COALESCE(c.choice_index, 0) AS choice_index, l.model, j.model_fingerprint, j.status,
               c.text, c.reasoning, c.finish_reason, c.stop_cause, {usage},
               c.logprobs{json} AS logprobs, COALESCE(c.seed, i.seed) AS seed,
               j.error, j.attempts, j.worker, j.created_at, j.started_at, j.finished_at,
               i.metadata{json} AS metadata, j.restarts
        FROM jobs j
        JOIN inputs i ON i.job_id = j.id
        JOIN lanes l ON l.id = j.lane_id
        LEFT JOIN batches b ON b.id = l.batch_id
        LEFT JOIN choices c ON c.job_id = j.id
        WHERE b.staged_until IS NULL
    """)
