"""Keep looking at a batch, or at all of them, while the workers go on."""

import sys
import time
from contextlib import suppress
from typing import TextIO

import click

from batchmill.cli.meter import LINE_SECONDS, Meter, Pace, ended
from batchmill.cli.status import show_batch, show_overview
from batchmill.client.handles import Batch
from batchmill.errors import DatabaseUnavailableError
from batchmill.exports.export import Export
from batchmill.result import BatchStatus
from batchmill.store.db.database import Database
from batchmill.store.queue import controls
from batchmill.store.read import progress, results

_REDRAW_SECONDS = 1
# A file that is followed is written anew after this many times what the last write took.
_REST_FACTOR = 10


def watch_batch(batch: Batch, stream: TextIO | None = None) -> BatchStatus:
    """Show its progress until it is done."""
    with Meter(status := batch.status(), stream) as meter:
        while not status.done:
            with suppress(DatabaseUnavailableError):
                status = batch.status()
                meter.show(status, progress.tokens_per_second(batch._database)[batch.id])
            status = _after(batch, _REDRAW_SECONDS) or status
    return status


def watch_as_json(batch: Batch) -> None:
    show_batch(status := batch.status(), as_json=True)
    while not status.done:
        with suppress(DatabaseUnavailableError):
            show_batch(status := _after(batch, LINE_SECONDS) or batch.status(), as_json=True)


def watch_all(database: Database, as_json: bool) -> None:
    """Until Ctrl-C."""
    database.check()
    paces: dict[str, Pace] = {}
    redraws = sys.stdout.isatty() and not as_json
    while True:
        with suppress(DatabaseUnavailableError):
            controls.expire_overdue(database)
            overview, speeds = progress.overview(database), progress.tokens_per_second(database)
            if redraws:
                click.clear()
            if redraws or as_json or not paces:
                show_overview(overview, as_json)
            for status in overview.batches:
                pace = paces.setdefault(status.id, Pace(status))
                if not (status.done or as_json):
                    click.echo(f"{status.id}: {pace.describe(status, speeds[status.id])}")
        time.sleep(_REDRAW_SECONDS if redraws else LINE_SECONDS)


def follow(batch: Batch, export: Export) -> None:
    """A stream gets each job as it ends. A file is replaced now and then, in input order."""
    database = batch._database
    if export.path is None:
        steps = batch._ended(None, with_rows=export.is_flat)
        layout = results.layout_of(database, batch.id)
        export.write(layout, batch._link.follow(batch.id, steps), live=True)
        return
    last, rest = None, 0.0
    while True:
        with suppress(DatabaseUnavailableError):
            status, start = _after(batch, rest) or batch.status(), time.monotonic()
            if (state := (ended(status), status.usage)) != last:
                export.write_batch(database, batch.id)
                last, rest = state, _REDRAW_SECONDS + _REST_FACTOR * (time.monotonic() - start)
            if status.done:
                return
        rest = max(rest, _REDRAW_SECONDS)


def _after(batch: Batch, seconds: float) -> BatchStatus | None:
    """Its last status, if it ends within that time."""
    try:
        return batch.wait(seconds)
    except TimeoutError:
        return None
