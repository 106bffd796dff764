"""The tables, and the public `results` and `requests` views."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TIMESTAMP = sa.DateTime(timezone=True)
USAGE = ["prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens"]

VISIBLE_JOBS = """
    jobs j
    JOIN inputs i ON i.job_id = j.id
    JOIN lanes l ON l.id = j.lane_id
    LEFT JOIN batches b ON b.id = l.batch_id
"""


def count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


def job_key() -> sa.Column[str]:
    return sa.Column("job_id", ID, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


def partial_index(
    name: str, table: str, columns: list[str], where: str, unique: bool = False
) -> None:
    clause = sa.text(where)
    op.create_index(
        name, table, columns, unique=unique, sqlite_where=clause, postgresql_where=clause
    )


def upgrade() -> None:
    create_queue()
    create_records()
    create_views()


def create_queue() -> None:
    op.create_table(
        "batches",
        sa.Column("id", ID, primary_key=True),
        sa.Column("name", sa.Text, unique=True),
        sa.Column("key", sa.Text, unique=True),
        sa.Column("created_at", TIMESTAMP, nullable=False),
        sa.Column("staged_until", TIMESTAMP),
    )
    partial_index("ix_batches_staged", "batches", ["staged_until"], "staged_until IS NOT NULL")
    op.create_table(
        "lanes",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("batch_id", ID, sa.ForeignKey("batches.id", ondelete="CASCADE")),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        *map(count, ["queued", "running", "succeeded", "failed", "cancelled", "expired"]),
        *map(count, [*USAGE, "finish_stop", "finish_length"]),
    )
    op.create_index("ix_lanes_batch", "lanes", ["batch_id"])
    partial_index("ix_lanes_waiting", "lanes", ["model"], "queued > 0")
    partial_index("ix_lanes_shared", "lanes", ["model", "priority"], "batch_id IS NULL", True)
    op.create_table(
        "jobs",
        sa.Column("id", ID, primary_key=True),
        sa.Column("lane_id", sa.Integer, sa.ForeignKey("lanes.id"), nullable=False),
        sa.Column("sort_key", sa.LargeBinary, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        sa.Column("strikes", sa.Integer, nullable=False, server_default="0"),
        sa.Column("worker", sa.Text),
        sa.Column("model_fingerprint", sa.Text),
        sa.Column("error_code", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("created_at", TIMESTAMP, nullable=False),
        sa.Column("started_at", TIMESTAMP),
        sa.Column("finished_at", TIMESTAMP),
    )
    op.create_index("ix_jobs_lane", "jobs", ["lane_id"])
    partial_index("ix_jobs_queued", "jobs", ["lane_id", "sort_key", "id"], "status = 'queued'")
    partial_index("ix_jobs_running", "jobs", ["worker"], "status = 'running'")
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("model_fingerprint", sa.Text, nullable=False),
        sa.Column("batch_id", ID),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("last_seen_at", TIMESTAMP, nullable=False),
        sa.Column("lease_expires_at", TIMESTAMP, nullable=False),
    )


def create_records() -> None:
    op.create_table(
        "inputs",
        job_key(),
        sa.Column("position", sa.BigInteger),
        sa.Column("custom_id", sa.Text),
        sa.Column("endpoint", sa.Text, nullable=False),
        sa.Column("seed", sa.BigInteger, nullable=False),
        sa.Column("metadata", sa.Text),
        sa.Column("prompt", sa.Text),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "choices",
        job_key(),
        sa.Column("choice_index", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("finish_reason", sa.Text),
        sa.Column("stop_cause", sa.Text),
        *map(count, USAGE),
        sa.Column("seed", sa.BigInteger, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.Column("exact_text", sa.LargeBinary),
        sa.Column("reasoning", sa.Text),
        sa.Column("logprobs", sa.Text),
        sa.Column("token_ids", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "completions",
        job_key(),
        sa.Column("number", sa.BigInteger, nullable=False, unique=True),
        sa.Column("batch_id", ID),
    )
    op.create_index("ix_completions_batch", "completions", ["batch_id", "number"])
    op.create_table(
        "completion_counter",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("last", sa.BigInteger, nullable=False),
    )
    op.execute("INSERT INTO completion_counter VALUES (1, 0)")


def create_views() -> None:
    json = "::jsonb" if op.get_bind().dialect.name == "postgresql" else ""
    usage = ", ".join(f"COALESCE(c.{name}, 0) AS {name}" for name in USAGE)
    op.execute(f"""
        CREATE VIEW results AS
        SELECT j.id AS job_id, l.batch_id, i.custom_id,
               COALESCE(c.choice_index, 0) AS choice_index, l.model, j.model_fingerprint, j.status,
               c.text, c.reasoning, c.finish_reason, c.stop_cause, {usage},
               c.logprobs{json} AS logprobs, COALESCE(c.seed, i.seed) AS seed,
               j.error, j.attempts, j.worker, j.created_at, j.started_at, j.finished_at,
               i.metadata{json} AS metadata
        FROM {VISIBLE_JOBS} LEFT JOIN choices c ON c.job_id = j.id
        WHERE b.staged_until IS NULL
    """)
    op.execute(f"""
        CREATE VIEW requests AS
        SELECT j.id AS job_id, l.batch_id, i.custom_id, i.position, i.prompt, i.body{json} AS body
        FROM {VISIBLE_JOBS}
        WHERE b.staged_until IS NULL
    """)
