"""Alembic migrations of batchmill's store. `batchmill db upgrade` runs them."""
