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

    @classmethod
    def of(cls, key: str | None, *content: object) -> Self | None:
        if key is None:
            return None
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        return cls(check_name("idempotency_key", key), digest)

    def find(self, database: Database) -> str | None:
        """The job or batch that was stored under this key."""
        with database.read() as connection:
            row = connection.execute(select(idempotency_keys).filter_by(key=self.key)).first()
        if row and row.digest != self.digest:
            raise InputError(
                f"idempotency_key: {self.key!r} was used for {row.job_id or row.batch_id}, "
                "with other content; give this one a key of its own"
            )
        return str(row.job_id or row.batch_id) if row else None

    def write(self, connection: Connection, **owner: str) -> None:
        """Raises `IntegrityError` if a rival has committed the key first."""
        connection.execute(insert(idempotency_keys).values(**self._asdict(), **owner))
