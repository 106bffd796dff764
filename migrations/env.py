"""Runs on the connection that `batchmill.store.db.schema` passes in, inside its transaction."""

from alembic import context

from batchmill.store.db.tables import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
)
context.run_migrations()
