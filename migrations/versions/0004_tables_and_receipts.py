"""Input rows, idempotency keys, `error_code` in the `results` view, and `batch_summary`."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
STATES = ["queued", "running", "succeeded", "failed", "cancelled", "expired"]
USAGE = ["prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens"]


def upgrade() -> None:
    op.add_column("batches", sa.Column("layout", sa.Text))
    op.add_column("inputs", sa.Column("cells", sa.Text))
    for table in ("jobs", "completions"):
        op.add_column(table, sa.Column("size", sa.BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "receipts",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("job_id", ID, sa.ForeignKey("jobs.id", ondelete="CASCADE"), unique=True),
        sa.Column("batch_id", ID, sa.ForeignKey("batches.id", ondelete="CASCADE"), unique=True),
    )
    is_postgresql = op.get_bind().dialect.name == "postgresql"
    if not is_postgresql:
        op.execute("DROP VIEW results")
    op.execute(results_view(is_postgresql))
    op.execute(summary_view("string_agg" if is_postgresql else "group_concat"))


def results_view(is_postgresql: bool) -> str:
    # On PostgreSQL, replacing keeps the grants on the view and the users' own views over it.
    create, json = ("CREATE OR REPLACE", "::jsonb") if is_postgresql else ("CREATE", "")
    usage = ", ".join(f"COALESCE(c.{name}, 0) AS {name}" for name in USAGE)
    return f"""
        {create} VIEW results AS
        SELECT j.id AS job_id, l.batch_id, i.custom_id,
               COALESCE(c.choice_index, 0) AS choice_index, l.model, j.model_fingerprint, j.status,
               c.text, c.reasoning, c.finish_reason, c.stop_cause, {usage},
               c.logprobs{json} AS logprobs, COALESCE(c.seed, i.seed) AS seed,
               j.error, j.attempts, j.worker, j.created_at, j.started_at, j.finished_at,
               i.metadata{json} AS metadata, j.restarts, j.error_code
        FROM jobs j
        JOIN inputs i ON i.job_id = j.id
        JOIN lanes l ON l.id = j.lane_id
        LEFT JOIN batches b ON b.id = l.batch_id
        LEFT JOIN choices c ON c.job_id = j.id
        WHERE b.staged_until IS NULL
    """


def summary_view(join_texts: str) -> str:
    totals = {"total": " + ".join(f"l.{state}" for state in STATES)}
    totals |= {name: f"l.{name}" for name in [*STATES, *USAGE, "finish_stop", "finish_length"]}
    sums = ", ".join(f"CAST(COALESCE(sum({v}), 0) AS BIGINT) AS {n}" for n, v in totals.items())
    return f"""
        CREATE VIEW batch_summary AS
        SELECT b.id AS batch_id, b.name, {join_texts}(l.model, ', ') AS model,
               max(l.priority) AS priority, {sums}, b.created_at,
               CASE WHEN sum(l.queued + l.running) = 0 THEN (
                   SELECT j.finished_at FROM completions c JOIN jobs j ON j.id = c.job_id
                   WHERE c.batch_id = b.id ORDER BY c.number DESC LIMIT 1
               ) END AS finished_at
        FROM batches b LEFT JOIN lanes l ON l.batch_id = b.id
        WHERE b.staged_until IS NULL
        GROUP BY b.id
    """
