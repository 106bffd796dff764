"""Flat rows as Arrow or Parquet."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchmill.arrow_values import to_column, unpack_schema
from batchmill.exports.flat import FlatTable

_TYPES = {"boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64()}
_SIZED = {str, list, dict}
_BATCH_ROWS, _BATCH_BYTES, _GROUP_BYTES = 1024, 2**20, 8 * 2**20


def to_table(table: FlatTable, rows: Iterable[list[Any]]) -> pa.Table:
    schema, exact = _schema(table)
    return pa.Table.from_batches(_batches(schema, exact, rows), schema)


def write_parquet(file: IO[bytes], table: FlatTable, rows: Iterable[list[Any]]) -> None:
    schema, exact = _schema(table)
    group, size = [], 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in _batches(schema, exact, rows):
            group.append(batch)
            if (size := size + batch.nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _schema(table: FlatTable) -> tuple[pa.Schema, dict[str, pa.DataType]]:
    """And the types of the columns that came from a Parquet file."""
    layout, exact = table.layout, {}
    if layout.arrow_schema and layout.columns:
        exact = {field.name: field.type for field in unpack_schema(layout.arrow_schema)}
    return pa.schema((name, exact.get(name, _type(kind))) for name, kind in table.columns), exact


def _type(kind: str) -> pa.DataType:
    return pa.list_(_type(kind[:-2])) if kind.endswith("[]") else _TYPES.get(kind, pa.string())


def _batches(
    schema: pa.Schema, exact: dict[str, pa.DataType], rows: Iterable[list[Any]]
) -> Iterator[pa.RecordBatch]:
    for chunk in _chunks(rows):
        columns = [
            to_column(list(values), field.type)
            if field.name in exact
            else _column(values, field.type)
            for field, values in zip(schema, zip(*chunk, strict=True), strict=True)
        ]
        yield pa.record_batch(columns, schema=schema)


def _chunks(rows: Iterable[list[Any]]) -> Iterator[list[list[Any]]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum([len(v) if type(v) is str else len(repr(v)) for v in row if type(v) in _SIZED])
        if len(chunk) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _column(values: Iterable[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(_held(values, kind), kind)


def _held(values: Iterable[Any], kind: pa.DataType) -> list[Any]:
    if pa.types.is_list(kind):
        return [items and _held(items, kind.value_type) for items in values]
    if pa.types.is_floating(kind):
        return [value and float(value) for value in values]
    if pa.types.is_string(kind):
        return [
            value if value is None or type(value) is str else json.dumps(value, ensure_ascii=False)
            for value in values
        ]
    return list(values)
