"""A Jinja template over a row. The cells are values, and never part of the template."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill.errors import InputError
from batchmill.formats.columns import find_column, listed

_WHOLE_ROW = "row"


class RowTemplate:
    def __init__(self, option: str, source: str) -> None:
        self._option = option
        environment = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined,
            keep_trailing_newline=True,
            finalize=lambda value: "" if value is None else value,
        )
        # They are handed in with the row, so that a column can be called `range`.
        self._functions = {
            name: environment.globals[name] for name in ("range", "dict", "namespace")
        }
        environment.globals.clear()
        try:
            self.names = sorted(meta.find_undeclared_variables(environment.parse(source)))
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(f"{option}, line {error.lineno}: {error.message}") from None

    def bind(self, columns: Sequence[str], *, need_all: bool) -> dict[str, str]:
        """The column for each name that has one."""
        found = {name: find_column(name, columns) for name in self.names}
        for name, column in found.items():
            if need_all and column is None and name not in (_WHOLE_ROW, *self._functions):
                raise self._fault(f"there is no column `{name}`", columns)
        return {name: column for name, column in found.items() if column is not None}

    def render(self, cells: Mapping[str, Any], bound: Mapping[str, str]) -> str:
        values = {name: cells[column] for name, column in bound.items()}
        try:
            return self._template.render({**self._functions, _WHOLE_ROW: cells, **values})
        except UndefinedError as error:
            raise self._fault(str(error), list(cells)) from None
        except Exception as error:  # a template can raise anything, as by 1 / 0
            raise InputError(f"{self._option}: {error!s:.200}") from None

    def _fault(self, message: str, columns: Sequence[str]) -> InputError:
        return InputError(f"{self._option}: {message:.200}; the columns are {listed(columns)}")
