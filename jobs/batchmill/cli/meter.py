"""A batch's progress: a bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from batchmill.result import BatchStatus
from batchmill.terminal import counted

LINE_SECONDS = 10


def ended(status: BatchStatus) -> int:
    return status.total - status.queued - status.running


class Pace:
    """Words for how a batch has gone since it was first seen."""

    def __init__(self, status: BatchStatus) -> None:
        self._start = time.monotonic()
        self._ended_at_start = ended(status)
        self._speeds = self._samples = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def describe(self, status: BatchStatus, tokens_per_second: float) -> str:
        parts = [f"{ended(status):,}/{status.total:,} jobs"]
        parts += [f"{status.failed:,} failed"] * bool(status.failed)
        parts.append(f"{tokens_per_second:,.0f} tokens/s")
        if status.unserved_models:
            parts.append(f"no worker serves {', '.join(status.unserved_models)}")
        elif not status.done:
            left = self._seconds_left(status, tokens_per_second)
            parts.append("time left unknown" if left is None else f"about {_duration(left)} left")
        return ", ".join(parts)

    def _seconds_left(self, status: BatchStatus, tokens_per_second: float) -> float | None:
        """The jobs to come are taken to be like those so far, and the running ones half done."""
        jobs = status.queued + status.running / 2
        if tokens_per_second or self._samples:
            self._speeds, self._samples = self._speeds + tokens_per_second, self._samples + 1
        if self._speeds and status.succeeded and (tokens := status.usage.completion_tokens):
            return jobs * tokens / status.succeeded / (self._speeds / self._samples)
        if (done := ended(status) - self._ended_at_start) > 0:
            return jobs * self.seconds / done
        return None


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(min(seconds, timedelta.max.days)))


class Meter:
    def __init__(self, status: BatchStatus, stream: TextIO | None = None) -> None:
        """On a `stream` other than stderr, the first line comes at once."""
        self._stream = stream or sys.stderr
        self._pace = Pace(status)
        self._next_line = 0.0 if stream else LINE_SECONDS
        self._tokens = 0
        self._bar = Progress(
            TimeElapsedColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(file=self._stream),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not self._stream.isatty(),
        )
        self._task = self._bar.add_task("", total=status.total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, status: BatchStatus, tokens_per_second: float) -> None:
        text = self._pace.describe(status, tokens_per_second)
        if not self._bar.disable:
            self._bar.update(self._task, completed=ended(status), description=text, refresh=True)
        elif self._pace.seconds >= self._next_line:
            self._next_line = self._pace.seconds + LINE_SECONDS
            print(text, file=self._stream, flush=True)

    def count(self, status: BatchStatus, generated_tokens: int) -> None:
        """For the process that does the work, and so knows every token."""
        self._tokens = generated_tokens
        self.show(status, generated_tokens / self._pace.seconds)

    def speed(self) -> str:
        tokens, seconds = self._tokens, self._pace.seconds
        return f"{tokens / seconds:,.0f} tokens/s ({counted(tokens, 'token')} in {seconds:,.2f} s)"
