"""Rows from JSONL, or from one JSON array."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

from batchmill.errors import InputError
from batchmill.inputs.source import (
    FileError,
    Row,
    checked_line,
    is_undecoded,
    lines_of,
    wrong_encoding,
)
from batchmill.request import MAX_REQUEST_BYTES


def read_json(file: TextIO) -> Iterator[Row]:
    """The first character tells which, since programs write both under either ending."""
    start = 1
    while (first := file.readline(MAX_REQUEST_BYTES + 1)) and not first.strip("\ufeff \t\n"):
        start += 1
    if first.lstrip("\ufeff \t").startswith("["):
        yield from _array("\n" * (start - 1) + first.lstrip("\ufeff") + file.read(), file.encoding)
        return
    lines = chain([checked_line(first, start)], lines_of(file, start + 1))
    for number, line in enumerate(lines, start):
        if line and not line.isspace():
            yield _line(f"line {number}", line, file.encoding)


def decode(text: str) -> Any:
    """Raises `JSONDecodeError` for bad syntax, and `InputError` for any other fault."""
    try:
        return _decoder.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise InputError("is nested too deeply") from None
    except ValueError as error:
        raise InputError(str(error).partition(";")[0]) from None


def not_json(error: json.JSONDecodeError) -> str:
    return f"is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def _line(place: str, line: str, encoding: str) -> Row:
    if is_undecoded(line):
        return Row(place, {}, wrong_encoding(encoding))
    try:
        return _row(place, decode(line.removesuffix("\n")))
    except json.JSONDecodeError as error:
        return Row(
            place,
            {},
            f"{not_json(error)}; each line must be one whole JSON object, or give --format",
        )
    except InputError as error:
        return Row(place, {}, str(error))


def _array(text: str, encoding: str) -> Iterator[Row]:
    if is_undecoded(text):
        number = next(n for n, line in enumerate(text.split("\n"), 1) if is_undecoded(line))
        raise FileError(wrong_encoding(encoding), f"line {number}")
    try:
        items = decode(text)
    except json.JSONDecodeError as error:
        raise FileError(not_json(error), f"line {error.lineno}") from None
    except InputError as error:
        raise FileError(str(error)) from None
    for number, item in enumerate(items, 1):
        yield _row(f"item {number}", item)


def _row(place: str, value: object) -> Row:
    if isinstance(value, str):
        return Row(place, {"prompt": value})
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, "is not a JSON object")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(name for name, _ in pairs if fields.pop(name, fields) is fields)
        raise InputError(f"{repeated:.60}: is given twice")
    return fields


_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
