"""A batch's fingerprint and origin, a worker's state, and which running jobs are generating."""

import base64
import json

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def upgrade() -> None:
    op.add_column("batches", sa.Column("origin", sa.Text))
    op.add_column("lanes", sa.Column("model_fingerprint", sa.Text))
    op.add_column("lanes", sa.Column("fingerprints", sa.Text, nullable=False, server_default=""))
    op.add_column("lanes", flag("strict_model"))
    op.add_column("jobs", flag("generating"))
    op.add_column("workers", sa.Column("state", sa.Text, nullable=False, server_default="ready"))
    bind_started_batches(op.get_bind())
    note_input_files(op.get_bind())


def bind_started_batches(connection: sa.Connection) -> None:
    """Each is bound to the last fingerprint that started one of its jobs."""
    used = sa.text("""
        SELECT j.lane_id, j.model_fingerprint FROM jobs j JOIN lanes l ON l.id = j.lane_id
        WHERE l.batch_id IS NOT NULL AND j.model_fingerprint IS NOT NULL
        GROUP BY j.lane_id, j.model_fingerprint ORDER BY max(j.started_at)
    """)
    bind = sa.text("""
        UPDATE lanes SET model_fingerprint = :fingerprint,
            fingerprints = ltrim(fingerprints || ' ' || :fingerprint) WHERE id = :id
    """)
    for lane_id, fingerprint in connection.execute(used).all():
        connection.execute(bind, {"id": lane_id, "fingerprint": fingerprint})


def note_input_files(connection: sa.Connection) -> None:
    layouts = sa.text("SELECT id, layout FROM batches WHERE layout IS NOT NULL")
    note = sa.text("UPDATE batches SET origin = :origin WHERE id = :id")
    for batch_id, layout in connection.execute(layouts).all():
        if source := json.loads(layout).get("source"):
            file = base64.urlsafe_b64decode(source).decode(errors="replace")
            connection.execute(note, {"id": batch_id, "origin": json.dumps({"file": file})})
