"""The commands that show how stored work goes, and what came of it."""

import sys
from pathlib import Path

import click

from batchmill.cli import options
from batchmill.cli.operations import open_handle, target
from batchmill.cli.options import Values
from batchmill.terminal import counted, say


@click.command()
@click.argument("batch", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", is_flag=True, help="Go on until the batch is done, or until Ctrl-C.")
@options.producer_settings
def status(batch: str | None, as_json: bool, watch: bool, given: Values) -> None:
    """Show one batch, or the recent batches and the workers."""
    from batchmill.cli import watching
    from batchmill.cli.status import show_batch, show_overview
    from batchmill.cli.summary import say_summary
    from batchmill.client.blocking import Client
    from batchmill.store.queue import controls
    from batchmill.store.read import progress

    with Client(**given) as client:
        database = client._database
        if batch is None and watch:
            watching.watch_all(database, as_json)
        elif batch is None:
            controls.expire_overdue(database)
            show_overview(progress.overview(database), as_json)
        elif not watch:
            show_batch(client.batch(batch).status(), as_json)
        elif as_json:
            watching.watch_as_json(client.batch(batch))
        else:
            end = watching.watch_batch(client.batch(batch), sys.stdout)
            say_summary(database, end, stream=sys.stdout)


@click.command()
@click.argument("batch")
@options.output
@options.output_format("--format")
@click.option("--follow", is_flag=True, help="Go on exporting until the batch is done.")
@options.producer_settings
def results(
    batch: str, output: Path | None, output_format: str | None, follow: bool, given: Values
) -> None:
    """Export a batch's results so far, in input order."""
    from batchmill.cli import watching
    from batchmill.client.blocking import Client
    from batchmill.exports.export import Export

    with Client(**given) as client:
        export = Export(output, output_format, keep=[Path(client._database.location)])
        handle = client.batch(batch)
        export.spare_input_of(client._database, handle.id)
        if follow:
            watching.follow(handle, export)
            return
        export.write_batch(client._database, handle.id)
        if missing := handle.status().total - export.written:
            say(f"{counted(missing, 'job')} left out, as not yet ended; --follow waits for them")


@click.command()
@target
@options.producer_settings
def wait(target: str, given: Values) -> None:
    """Wait until a batch or job has ended. Exits 1 unless all succeeded."""
    from batchmill.cli.summary import say_summary
    from batchmill.cli.watching import watch_batch
    from batchmill.client.handles import Job

    with open_handle(target, given) as handle:
        if isinstance(handle, Job):
            job = handle.wait()
            say(f"{job.job_id} {job.status}" + (f": {job.error.message}" if job.error else ""))
            sys.exit(0 if job.status == "succeeded" else 1)
        end = watch_batch(handle)
        say_summary(handle._database, end)
    sys.exit(0 if end.succeeded == end.total else 1)
