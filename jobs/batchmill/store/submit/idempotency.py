"""Idempotency keys: what was stored under each, so that a repeat stores nothing."""

import hashlib
import json
from typing import NamedTuple, Self

from sqlalchemy import Connection, insert, select

from batchmill.errors import InputError
from batchmill.names import check_name
from batchmill.store.db.database import Database
from batchmill.store.db.tables import idempotency_keys


class IdempotencyKey(NamedTuple):
    key: str
    digest: str
    older_digest: str
    """As keys were first stored, when the order of a row's keys counted."""

    @classmethod
    def of(cls, key: str, content: list[object], older_content: list[object]) -> Self:
        digests = (hashlib.sha256(json.dumps(c).encode()) for c in (content, older_content))
        return cls(check_name("idempotency_key", key), *(d.hexdigest() for d in digests))

    def find(self, database: Database) -> str | None:
        """The job or batch that was stored under this key."""
        with database.read() as connection:
            row = connection.execute(select(idempotency_keys).filter_by(key=self.key)).first()
        if row and row.digest not in (self.digest, self.older_digest):
            raise InputError(
                f"idempotency_key: {self.key!r} was used for {row.job_id or row.batch_id}, "
                "with other content; give this one a key of its own"
            )
        return str(row.job_id or row.batch_id) if row else None

    def write(self, connection: Connection, **owner: str) -> None:
        """Raises `IntegrityError` if a rival has committed the key first."""
        values = {"key": self.key, "digest": self.digest, **owner}
        connection.execute(insert(idempotency_keys).values(values))
