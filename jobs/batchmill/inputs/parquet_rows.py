"""Rows from Parquet."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from batchmill.arrow_values import pack_schema, to_values
from batchmill.errors import InputError
from batchmill.inputs.columns import check_distinct
from batchmill.inputs.source import Check, FileError, Row
from batchmill.layout import Layout

_BATCH_ROWS, _BATCH_BYTES = 512, 4 * 2**20


def read_parquet(file: IO[bytes], check: Check, layout: Layout) -> Iterator[Row]:
    """`layout` is told the columns' types."""
    with ExitStack() as stack:
        # Its index is at its end, so a pipe or a compressed file will not do.
        if not (isinstance(file, BufferedReader) and file.seekable()):
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            check_distinct(table.schema_arrow.names)
            check(table.schema_arrow.names)
            layout.arrow_schema = pack_schema(table.schema_arrow)
            for number, cells in enumerate(_rows(table), 1):
                if any(value is not None for value in cells.values()):
                    yield Row(f"row {number}", cells)
        except (pa.ArrowException, UnicodeError) as error:
            raise FileError(f"cannot be read as Parquet: {error}") from None
        except InputError as error:
            raise FileError(str(error)) from None


def _rows(table: pq.ParquetFile) -> Iterator[dict[str, object]]:
    names = table.schema_arrow.names
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        fitting = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        for batch in table.iter_batches(min(fitting + 1, _BATCH_ROWS), [index], use_threads=False):
            for values in zip(*map(to_values, batch.columns), strict=True):
                yield dict(zip(names, values, strict=True))
