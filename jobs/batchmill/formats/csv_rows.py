"""Rows from CSV or TSV. Every cell stays text."""

import csv
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, TextIO

from batchmill.errors import InputError
from batchmill.formats.columns import check_distinct
from batchmill.formats.source import FileError, Row, is_undecoded, lines_of, wrong_encoding
from batchmill.request import MAX_REQUEST_BYTES

logger = logging.getLogger(__name__)

Check = Callable[[Sequence[str]], object]
"""Raises `InputError` unless these columns can give a prompt."""

_DELIMITERS = ",;\t|"
# No text holds it, so a line of a table with one column is one cell, commas and all.
_NO_DELIMITER = "\x1f"
# The header is looked for in this many lines.
_SAMPLE_LINES = 30


class _Header(NamedTuple):
    cells: list[str]
    delimiter: str
    line: int
    """The number of its last line."""
    below: list[list[str]]

    @property
    def width(self) -> int:
        return _filled(self.cells)

    @property
    def columns(self) -> list[str]:
        """pandas leaves its index unnamed, and spreadsheets add empty columns at the end."""
        names = [cell.strip() for cell in self.cells]
        while not names[-1]:
            names.pop()
        return [name or f"column_{number}" for number, name in enumerate(names, 1)]


def read_csv(file: TextIO, check: Check) -> Iterator[Row]:
    csv.field_size_limit(MAX_REQUEST_BYTES)
    lines = lines_of(file)
    sample = list(islice(lines, _SAMPLE_LINES))
    if (header := _find_header(sample, check, file.encoding)) is None:
        return
    columns, line = header.columns, header.line
    if any(_filled(above.split(header.delimiter)) for above in sample[: line - 1]):
        logger.info("the header is line %d; what stands above it is left out", line)
    reader = csv.reader(
        chain(sample[line:], lines),
        delimiter=header.delimiter if len(header.cells) > 1 else _NO_DELIMITER,
        skipinitialspace=_is_padded(sample[line - 1 :], header.delimiter),
        strict=True,
    )
    try:
        for cells in reader:
            # Joined files repeat their header.
            if (text := "".join(cells)).strip() and (
                len(cells) == 1 or not _repeats(cells, header)
            ):
                fault = wrong_encoding(file.encoding) if is_undecoded(text) else None
                if len(cells) < len(columns) or _filled(cells[len(columns) :]):
                    fault = (
                        f"has {len(cells)} cell{'s' * (len(cells) != 1)} where the header has "
                        f"{len(columns)}; a cell that holds {header.delimiter!r} or a line break "
                        "needs quotes around it"
                    )
                yield Row(f"line {line + 1}", dict(zip(columns, cells, strict=False)), fault)
            line = header.line + reader.line_num
    except csv.Error as error:
        advice = 'a cell that opens with a quote must end with one, and write others as ""'
        raise FileError(f"{error}; {advice}", f"line {line + 1}") from None


def _find_header(sample: list[str], check: Check, encoding: str) -> _Header | None:
    """The first row with the columns that the prompt needs, under whichever delimiter has one."""
    possible = [header for delimiter in _DELIMITERS for header in _possible(sample, delimiter)]
    if not possible:
        return None
    possible.sort(key=lambda header: (header.line, -header.width))
    fitting = [header for header in possible if _fits(header, check)]
    if not fitting:
        header = max(possible, key=_is_table)
    elif fitting[0].width == 1:  # which may be a title, such as "Messages"
        header = max(fitting, key=_is_table)
    else:
        header = fitting[0]
    try:
        if is_undecoded("".join(header.cells)) or "\0" in "".join(header.cells):
            raise InputError(wrong_encoding(encoding))
        check_distinct(header.columns)
        check(header.columns)
    except InputError as error:
        raise FileError(str(error), f"line {header.line}") from None
    return header


def _possible(sample: list[str], delimiter: str) -> Iterator[_Header]:
    """The rows above which there is a title at most: narrower rows, or any before an empty one."""
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(cells, reader.line_num) for cells in reader]
    except csv.Error:  # a cell past the limit, which the real reader reports
        return
    widest = 0
    for index, (cells, line) in enumerate(rows):
        if _filled(cells) > widest or _filled(cells) == widest == 1:
            below = [row for row, _ in rows[index + 1 :] if _filled(row)]
            yield _Header(cells, delimiter, line, below)
        widest = max(widest, _filled(cells)) if _filled(cells) else 0


def _fits(header: _Header, check: Check) -> bool:
    try:
        check(header.columns)
    except InputError:
        return False
    return True


def _is_table(header: _Header) -> bool:
    """The last row of the sample may be cut short."""
    below = header.below[:-1] or header.below
    return header.width > 1 and {len(row) for row in below} == {len(header.cells)}


def _repeats(cells: list[str], header: _Header) -> bool:
    return cells[0].lstrip() == header.cells[0] and [c.lstrip() for c in cells] == header.cells


def _is_padded(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter of the header, and the first one below it."""
    header, *rows = (line.split(delimiter)[1:] for line in lines if line.strip())
    return bool(header) and all(cell[:1] == " " for cell in header + (rows[0][:1] if rows else []))


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
