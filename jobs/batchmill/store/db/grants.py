"""The PostgreSQL grants that each kind of user needs."""

from typing import Literal

from batchmill.store.db.schema import POSTGRESQL_SCHEMA

Role = Literal["reader", "producer", "owner"]

_TABLES = f"ALL TABLES IN SCHEMA {POSTGRESQL_SCHEMA}"
_USAGE = f"USAGE ON SCHEMA {POSTGRESQL_SCHEMA}"
_GRANTS = {
    "reader": [_USAGE, f"SELECT ON {_TABLES}"],
    "producer": [
        _USAGE,
        f"SELECT, INSERT, UPDATE, DELETE ON {_TABLES}",
        f"USAGE ON ALL SEQUENCES IN SCHEMA {POSTGRESQL_SCHEMA}",
    ],
}


def advice(role: Role, user: str) -> str:
    if role == "owner":
        return f"run this as the role that owns the schema {POSTGRESQL_SCHEMA}, or may create it"
    name = '"' + user.replace('"', '""') + '"'
    statements = " ".join(f"GRANT {grant} TO {name};" for grant in _GRANTS[role])
    return f"have the schema's owner run: {statements}"
