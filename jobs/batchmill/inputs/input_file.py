"""Read a file of any format into a spool of requests, or say what is wrong with it."""

import logging
from collections import Counter
from collections.abc import Generator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from batchmill import file_formats
from batchmill.errors import InputError, RefusedFileError
from batchmill.inputs.column_mapping import ColumnMapping
from batchmill.inputs.csv_rows import read_csv
from batchmill.inputs.json_rows import read_json
from batchmill.inputs.request_builder import RequestBuilder
from batchmill.inputs.row_template import RowTemplate
from batchmill.inputs.source import (
    STDIN,
    FileError,
    Row,
    open_bytes,
    open_text,
    read_prompt_lines,
)
from batchmill.layout import Layout
from batchmill.request import Request, defaults_as_json
from batchmill.result import Origin

logger = logging.getLogger(__name__)

_FAULTS_SHOWN = 5


class RequestSink(Protocol):
    """Where a file's requests go. The store's `Spool` is one."""

    layout: Layout
    origin: Origin
    counts: Counter[str]
    """The number of valid requests for each model."""
    invalid: int

    def add(self, request: Request, origin: str, cells: Mapping[str, Any] | None) -> None:
        """Raises `InputError` to refuse the row."""

    def add_invalid(self, custom_id: str, error: str, cells: Mapping[str, Any] | None) -> None: ...


class InputFile:
    """The options are those of the command line, and are checked at once."""

    def __init__(
        self,
        path: Path,
        model: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        *,
        input_format: str | None = None,
        encoding: str = "utf-8",
        template: str | None = None,
        system: str | None = None,
        raw: bool = False,
        limit: int | None = None,
        skip_invalid: bool = False,
        **columns: Any,
    ) -> None:
        self.model = model
        self._path = path
        self._name = "standard input" if path == STDIN else str(path)
        self._format = input_format or file_formats.of_input(path, self._name)
        self._encoding = encoding
        self._limit = limit
        self._skip_invalid = skip_invalid
        self._mapping = ColumnMapping(
            is_table=self._format not in ("json", "jsonl"),
            template=None if template is None else RowTemplate("--template", template),
            system=None if system is None else RowTemplate("--system", system),
            **columns,
        )
        self._builder = RequestBuilder(self._mapping, model, defaults or {}, raw=raw)
        self._origin = Origin(
            file=_storable(self._name if path == STDIN else str(path.absolute())),
            template=_storable(template),
            system=_storable(system),
            defaults=defaults_as_json(defaults or {}),
        )

    def read(self, spool: RequestSink) -> None:
        faults: list[str] = []
        spool.origin = self._origin
        spool.layout.source = None if self._path == STDIN else bytes(self._path.absolute())
        try:
            with closing(self._rows(spool.layout)) as rows:
                for number, row in enumerate(islice(rows, self._limit), 1):
                    if (fault := self._add(spool, row, number)) is None:
                        continue
                    if len(faults) < _FAULTS_SHOWN:
                        faults.append(f"{self._name}, {row.place}: {fault}")
                    elif not self._skip_invalid:
                        raise RefusedFileError([*faults, "and more; --skip-invalid runs the rest"])
        except FileError as error:
            place = ", ".join(filter(None, [self._name, error.place]))
            raise RefusedFileError([*faults, f"{place}: {error}"]) from None
        if faults and not (self._skip_invalid and spool.counts):
            raise RefusedFileError(faults)
        if not spool.counts:
            raise InputError(f"{self._name}: has no requests")
        if blank := self._builder.blank_rows:
            logger.warning("the template's cells are all empty in %d of the rows", blank)
        if faults:
            logger.warning("\n".join([*faults, f"invalid, so failed: {spool.invalid:,} in all"]))

    def _rows(self, layout: Layout) -> Generator[Row]:
        if self._format == "parquet":
            from batchmill.inputs.parquet_rows import read_parquet

            with open_bytes(self._path) as binary:
                yield from read_parquet(binary, self._mapping.roles, layout)
            return
        with open_text(self._path, self._encoding) as file:
            if self._format == "text":
                yield from read_prompt_lines(file)
            elif self._mapping.is_table:
                yield from read_csv(file, self._mapping.roles)
            else:
                yield from read_json(file)

    def _add(self, spool: RequestSink, row: Row, number: int) -> str | None:
        """Returns the row's fault, if it has one."""
        builder, own_id, fault = self._builder, None, row.fault
        cells = None if builder.is_envelope(row.cells) else row.cells
        try:
            own_id = builder.own_id(row.cells) if row.cells or not fault else None
            if not fault:
                request = builder.request(row.cells, number if own_id is None else own_id)
                unnamed = ", whose id is its row number" if own_id is None else ""
                spool.add(request, row.place + unnamed, cells)
                return None
        except InputError as error:
            fault = fault or str(error)
        if self._skip_invalid:
            name = str(number if own_id is None else own_id)
            spool.add_invalid(name, f"{row.place}: {fault}", cells)
        return fault


def _storable(text: str | None) -> str | None:
    """A command line may hold bytes that are not UTF-8."""
    return text and text.encode(errors="replace").decode()
