"""What several choices, reasoning, logprobs and `extend` need to store."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


def upgrade() -> None:
    added: dict[str, list[sa.Column[Any]]] = {
        "jobs": [sa.Column("budget", sa.BigInteger)],
        "inputs": [sa.Column("schema_key", sa.Text)],
        "choices": [
            sa.Column("exact_reasoning", sa.LargeBinary),
            count("held_back"),
            sa.Column("scores", sa.LargeBinary),
        ],
        "checkpoints": [
            sa.Column("reasoning", sa.LargeBinary),
            count("reasoning_tokens"),
            count("held_back"),
            sa.Column("scores", sa.LargeBinary),
            sa.Column("finish_reason", sa.Text),
            sa.Column("stop_cause", sa.Text),
        ],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
