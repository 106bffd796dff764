"""A batch's progress: a bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from batchmill.cli.terminal import counted, say
from batchmill.result import BatchStatus

_LINE_SECONDS = 10


class Meter:
    def __init__(self, status: BatchStatus) -> None:
        self._start = self._last_line = time.monotonic()
        self._tokens = 0
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}"),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=status.total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, status: BatchStatus, generated_tokens: int) -> None:
        self._tokens = generated_tokens
        ended = status.total - status.queued - status.running
        failed = f", {status.failed:,} failed" if status.failed else ""
        text = f"{ended:,}/{status.total:,} jobs{failed}, {self._rate():,.0f} tokens/s"
        if not self._bar.disable:
            self._bar.update(self._task, completed=ended, description=text, refresh=True)
        elif time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            say(text)

    def speed(self) -> str:
        seconds = time.monotonic() - self._start
        return (
            f"{self._rate():,.0f} tokens/s ({counted(self._tokens, 'token')} in {seconds:,.2f} s)"
        )

    def _rate(self) -> float:
        return self._tokens / (time.monotonic() - self._start)
