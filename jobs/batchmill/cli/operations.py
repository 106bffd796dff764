"""The commands that act on a stored batch or job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from batchmill.cli import options
from batchmill.cli.options import Values
from batchmill.terminal import counted, say

if TYPE_CHECKING:
    from batchmill.client.handles import Batch, Job

target = click.argument("target", metavar="BATCH|JOB")


@click.command()
@target
@options.producer_settings
def cancel(target: str, given: Values) -> None:
    """Stop the jobs that have not ended. They keep their text so far."""
    with open_handle(target, given) as handle:
        say(f"{counted(handle.cancel(), 'job')} cancelled")


@click.command()
@target
@options.producer_settings
def retry(target: str, given: Values) -> None:
    """Queue again the jobs that failed, were cancelled or expired."""
    with open_handle(target, given) as handle:
        _say_queued(handle, handle.retry())


def extend(target: str, max_tokens: int | None, given: Values) -> None:
    with open_handle(target, given) as handle:
        _say_queued(handle, handle.extend(max_tokens))


def _say_queued(handle: "Batch | Job", count: int) -> None:
    from batchmill.store.queue.controls import partitions_of

    is_local = count and any(
        partition.private for partition in partitions_of(handle._database, handle.id)
    )
    advice = "; give the same `batchmill run` command again to do them" if is_local else ""
    say(f"{counted(count, 'job')} queued again{advice}")


@click.command()
@target
@options.producer_settings
def delete(target: str, given: Values) -> None:
    """Remove a batch or a lone job, with its requests and results."""
    with open_handle(target, given) as handle:
        handle.delete()
        say(f"{handle.id} deleted")


@contextmanager
def open_handle(target: str, given: Values) -> Iterator["Batch | Job"]:
    from batchmill.client.blocking import Client
    from batchmill.store.db.ids import is_job_id

    with Client(**given) as client:
        yield client.job(target) if is_job_id(target) else client.batch(target)
