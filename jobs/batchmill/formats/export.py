"""Write a stream of results to a file that is replaced whole, or to standard output."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from batchmill.errors import InputError
from batchmill.formats.batch_output import output_line
from batchmill.result import Result


class Export:
    """Checked when it is made, so that a bad path is refused before days of work."""

    def __init__(self, path: Path | None, file_format: str | None, keep: Iterable[Path]) -> None:
        """`path` is `None` for standard output. It may not be one of the files to `keep`."""
        self.path = path
        if path is None:
            return
        with self._reporting():
            if file_format is None and path.suffix.lower() != ".jsonl":
                raise InputError(f"{path}: the name must end in .jsonl, or give --format jsonl")
            if path.exists() and not path.is_file():
                raise InputError(f"{path}: is not a regular file; without -o, results go to stdout")
            if any(path.resolve() == other.resolve() for other in keep):
                raise InputError(f"{path}: is the input or the database; choose another output")
            draft = _draft_of(path.resolve())
            draft.touch()
            draft.unlink()

    def write(self, results: Iterable[Result]) -> int:
        """Returns the number of results written."""
        count = 0
        with self._open() as file:
            for result in results:
                file.write(output_line(result))
                count += 1
            file.flush()
        return count

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        if self.path is None:
            yield sys.stdout.buffer
            return
        target = self.path.resolve()
        draft = _draft_of(target)
        with self._reporting():
            try:
                with draft.open("xb") as file:
                    if target.exists():
                        shutil.copymode(target, draft)
                    yield file
                    os.fsync(file.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.path}: cannot be written: {error.strerror}") from None


def _draft_of(target: Path) -> Path:
    return target.with_name(f".batchmill-{secrets.token_hex(4)}.part")
