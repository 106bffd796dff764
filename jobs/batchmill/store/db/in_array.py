"""`column IN (…)` with one parameter, so that the statement is the same for any group of ids.

A parameter for each id has every statement built and parsed anew, which is slow.
"""

import json
from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Dialect, TypeDecorator, literal
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import NullType


class _Ids(TypeDecorator[list[str]]):
    impl = NullType
    cache_ok = True

    def process_bind_param(self, value: list[str] | None, dialect: Dialect) -> object:
        return json.dumps(value) if dialect.name == "sqlite" else value


class _InArray(FunctionElement[bool]):
    inherit_cache = True


def in_array(column: ColumnElement[str], values: Iterable[str]) -> ColumnElement[bool]:
    return _InArray(column, literal(list(values), _Ids()))


@compiles(_InArray)
def _compile(element: _InArray, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY(CAST({values} AS text[]))"
