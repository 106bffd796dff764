"""Give reuse keys to the jobs that were stored before there were any."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Row, bindparam, select, update

from batchmill.request import Request
from batchmill.store.db import ids
from batchmill.store.db.database import Database
from batchmill.store.db.in_array import in_array
from batchmill.store.db.tables import INVALID_INPUT, inputs, jobs, partitions
from batchmill.store.queue.controls import update_partitions
from batchmill.store.submit.reuse_keys import Identity, ReuseKeys

_GROUP, _GROUP_SIZE = 2000, 8 * 2**20
_Input = Row[*tuple[Any, ...]]


def add_missing_keys(database: Database) -> None:
    """It may be interrupted, or run twice at once: a key is the same whoever makes it."""
    with database.read() as connection:
        query = select(partitions.c.batch_id).where(~partitions.c.has_keys).distinct()
        batch_ids = connection.scalars(query).all()
    for batch_id in batch_ids:
        keys = _of_batch(database, batch_id) if batch_id else _of_lone_jobs(database)
        add = update(jobs).where(jobs.c.id == bindparam("job")).values(reuse_key=bindparam("key"))
        while group := [{"job": job_id, "key": key} for job_id, key in islice(keys, _GROUP)]:
            with database.write() as connection:
                connection.execute(add, group)
        with database.write() as connection:
            update_partitions(connection, batch_id, has_keys=True)


def _of_batch(database: Database, batch_id: str) -> Iterator[tuple[str, bytes]]:
    with closing(sqlite3.connect("")) as file:
        keys = ReuseKeys(file)
        for row in _inputs(database, batch_id):
            keys.add(row.position, _identity(row))
        for keyed in keys:
            yield ids.job_id_in_batch(batch_id, keyed.position), keyed.key


def _of_lone_jobs(database: Database) -> Iterator[tuple[str, bytes]]:
    return ((row.job_id, _identity(row).digest) for row in _inputs(database, None))


def _inputs(database: Database, batch_id: str | None) -> Iterator[_Input]:
    after = ""
    while True:
        unread: ColumnElement[bool] = (
            ids.covered_by(jobs.c.id, batch_id, after)
            if batch_id
            else (jobs.c.id > after) & ~jobs.c.id.like("job\\_%\\_%", escape="\\")
        )
        query = select(jobs.c.id, jobs.c.size).where(unread).order_by(jobs.c.id).limit(_GROUP)
        page, total = [], 0
        with database.read() as connection:
            for after, size in connection.execute(query).all():
                page.append(after)
                if (total := total + size) >= _GROUP_SIZE:
                    break
            is_valid = jobs.c.error_code.is_distinct_from(INVALID_INPUT)
            its = select(inputs).join(jobs).where(in_array(jobs.c.id, page), is_valid)
            rows = connection.execute(its.order_by(jobs.c.id)).all()
        if not page:
            return
        yield from rows


def _identity(row: _Input) -> Identity:
    own = {"custom_id": row.custom_id, "metadata": row.metadata and json.loads(row.metadata)}
    request = Request.model_validate_json(row.body).model_copy(update=own)
    return Identity.of(request, has_own_id=_has_own_id(row))


def _has_own_id(row: _Input) -> bool:
    """A row with no id was stored under its number, which then stands in none of its cells."""
    if row.cells is None or row.custom_id != str(row.position + 1):
        return True
    fields = Request.model_fields.keys() - {"custom_id"}
    cells = (value for name, value in json.loads(row.cells).items() if name not in fields)
    return any(str(value).removesuffix(".0") == row.custom_id for value in cells)
