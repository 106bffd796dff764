"""The commands that act on a stored batch or job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from batchmill.cli import options
from batchmill.cli.options import Values
from batchmill.terminal import counted, say

if TYPE_CHECKING:
    from batchmill.client.connections import Connections
    from batchmill.client.handles import Batch, Job

target = click.argument("target", metavar="BATCH|JOB")


@click.command()
@target
@options.producer_settings
def cancel(target: str, given: Values) -> None:
    """Stop the jobs that have not ended. They keep their text so far."""
    with open_target(target, given) as (_, handle):
        say(f"{counted(handle.cancel(), 'job')} cancelled")


@click.command()
@target
@options.producer_settings
def retry(target: str, given: Values) -> None:
    """Queue again the jobs that failed, were cancelled or expired."""
    with open_target(target, given) as (connections, handle):
        _say_queued(connections, handle.id, handle.retry())


def extend(target: str, max_tokens: int | None, given: Values) -> None:
    with open_target(target, given) as (connections, handle):
        _say_queued(connections, handle.id, handle.extend(max_tokens))


def _say_queued(connections: "Connections", batch_or_job: str, count: int) -> None:
    from batchmill.store.queue.controls import partitions_of

    is_local = count and any(
        partition.private for partition in partitions_of(connections.database, batch_or_job)
    )
    advice = "; give the same `batchmill run` command again to do them" if is_local else ""
    say(f"{counted(count, 'job')} queued again{advice}")


@click.command()
@target
@options.producer_settings
def delete(target: str, given: Values) -> None:
    """Remove a batch or a lone job, with its requests and results."""
    with open_target(target, given) as (_, handle):
        handle.delete()
        say(f"{handle.id} deleted")


@contextmanager
def open_target(target: str, given: Values) -> Iterator[tuple["Connections", "Batch | Job"]]:
    from batchmill.client.connections import Connections
    from batchmill.client.handles import Batch, Job
    from batchmill.store.db.ids import is_job_id
    from batchmill.store.read import progress, results

    with Connections.checked(**given) as connections:
        if is_job_id(target):
            results.check_job(connections.database, target)
            yield connections, Job(connections, target)
        else:
            yield connections, Batch(connections, progress.find_batch(connections.database, target))
