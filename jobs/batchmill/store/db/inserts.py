"""INSERTs that the two databases write differently."""

from collections.abc import Mapping, Sequence
from contextlib import closing

from sqlalchemy import Connection, Table, exc
from sqlalchemy.dialects import postgresql, sqlite

from batchmill.store.db.schema import POSTGRESQL_SCHEMA


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has the `on_conflict_*` methods."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]


def insert_many(connection: Connection, table: Table, rows: Sequence[Mapping[str, object]]) -> None:
    """Rows with the same keys, in the same order."""
    insert_tuples(connection, table, list(rows[0]), [tuple(row.values()) for row in rows])


def insert_tuples(
    connection: Connection,
    table: Table,
    names: Sequence[str],
    rows: Sequence[tuple[object, ...]],
    **common: object,
) -> None:
    """`rows` go to the driver as they are, so a time belongs among the values that they share."""
    if not rows:
        return
    dialect = connection.dialect
    columns = ", ".join(table.c[name].name for name in [*names, *common])
    shared = tuple(
        (table.c[name].type.dialect_impl(dialect).bind_processor(dialect) or _as_is)(value)
        for name, value in common.items()
    )
    if dialect.name == "sqlite":
        marks = ", ".join("?" * (len(names) + len(shared)))
        statement = f"INSERT INTO {table.name} ({columns}) VALUES ({marks})"
        connection.exec_driver_sql(statement, [row + shared for row in rows])
        return
    # COPY costs half of what INSERT does, at both ends.
    statement = f"COPY {POSTGRESQL_SCHEMA}.{table.name} ({columns}) FROM STDIN"
    driver_error = dialect.loaded_dbapi.Error
    try:
        with closing(connection.connection.cursor()) as cursor, cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(row + shared)
    except driver_error as error:
        raise exc.DBAPIError.instance(statement, None, error, driver_error) from error


def _as_is(value: object) -> object:
    return value
