"""Arrow columns as JSON values and back, so that a Parquet file's columns return as they came."""

import base64
from typing import Any

import pyarrow as pa
from pyarrow import types
from pydantic_core import from_json, to_json


def to_values(column: pa.Array) -> list[Any]:
    """Times and decimals become text, bytes base64, and NaN and infinity their names."""
    values = column.cast(_carrier(column.type)).to_pylist()
    encoded: list[Any] = from_json(to_json(values, bytes_mode="base64", inf_nan_mode="strings"))
    return encoded


def to_column(values: list[Any], kind: pa.DataType) -> pa.Array:
    carrier = _carrier(kind)
    if not (types.is_large_string(carrier) or types.is_integer(carrier)):
        values = [_revived(value, carrier) for value in values]
    return pa.array(values, carrier).cast(kind)


def pack_schema(schema: pa.Schema) -> str:
    fields = [field.with_type(_returnable(field.type)) for field in schema]
    return base64.b64encode(pa.schema(fields).serialize().to_pybytes()).decode()


def unpack_schema(packed: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(packed)))


def _carrier(kind: pa.DataType) -> pa.DataType:
    """A type that Python's own values hold without loss, and that Arrow can cast to and from."""
    if isinstance(kind, pa.BaseExtensionType):
        return _carrier(kind.storage_type)
    if types.is_dictionary(kind):
        return _carrier(kind.value_type)
    if types.is_struct(kind):
        return pa.struct([pa.field(field.name, _carrier(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_carrier(kind.key_type), _carrier(kind.item_type))
    if types.is_nested(kind):
        return pa.large_list(_carrier(kind.value_type))
    if types.is_time(kind) or types.is_duration(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    if types.is_temporal(kind) or types.is_decimal(kind) or "string" in str(kind):
        return pa.large_string()
    if "binary" in str(kind):
        return pa.large_binary()
    return pa.float64() if types.is_floating(kind) else kind


def _returnable(kind: pa.DataType) -> pa.DataType:
    try:
        pa.nulls(1, _carrier(kind)).cast(kind)
    except pa.ArrowException:
        return _carrier(kind)
    return kind


def _revived(value: Any, carrier: pa.DataType) -> object:
    if value is None:
        return None
    if types.is_struct(carrier):
        return {field.name: _revived(value[field.name], field.type) for field in carrier}
    if types.is_map(carrier):
        return [(_revived(k, carrier.key_type), _revived(v, carrier.item_type)) for k, v in value]
    if types.is_large_list(carrier):
        return [_revived(item, carrier.value_type) for item in value]
    if types.is_large_binary(carrier):
        return base64.urlsafe_b64decode(value)
    return float(value) if types.is_floating(carrier) else value
