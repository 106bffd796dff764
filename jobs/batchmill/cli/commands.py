"""The commands and their options. Each imports what it needs, so `--help` stays quick."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchmill.cli import operations, options
from batchmill.cli.options import Values
from batchmill.cli.terminal import counted, interrupt_once, say, start_logging
from batchmill.errors import BatchmillError, InputError
from batchmill.names import check_name, default_alias

if TYPE_CHECKING:
    from batchmill.formats.batch_input import InputFile
    from batchmill.store.database import Database

_REFUSED, _INTERRUPTED = 2, 130


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        start_logging()
        interrupt_once()
        try:
            return super().invoke(ctx)
        except BatchmillError as error:
            say(f"error: {error}")
            sys.exit(_REFUSED)
        except BrokenPipeError:
            raise  # the reader has seen enough, and click leaves quietly
        except OSError as error:
            say(f"error: {error}")
            # Python would try standard output once more at exit, and complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_REFUSED)
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="batchmill")
def cli() -> None:
    """Run large batches of long LLM generations, with the results in SQL."""


@cli.command()
@options.file
@options.model
@options.output
@options.output_format
@options.name
@options.alias
@options.reading
@options.request_defaults
@options.gpu
@options.executor_options
@options.run_settings
def run(
    file: Path,
    model: str,
    output: Path | None,
    file_format: str | None,
    name: str | None,
    alias: str | None,
    reading: Values,
    defaults: Values,
    gpu: str | None,
    executor: Values,
    given: Values,
) -> None:
    """Run a file from start to end, with no servers.

    The same command again does only what is left.
    """
    _require_worker_extra("run")
    from batchmill.cli.run import run_file
    from batchmill.formats.export import Export
    from batchmill.settings import load_settings
    from batchmill_worker.executor.protocol import Options
    from batchmill_worker.startup import plan_posts

    alias = _alias(model, alias)
    source = _input_file(file, alias, defaults, reading)
    plan = partial(plan_posts, load_settings(**given), model, alias, Options(**executor), gpu)
    with _database(given) as database:
        export = Export(output, file_format, keep=[file, Path(database.location)])
        succeeded = run_file(database, source, plan, name, export)
    sys.exit(0 if succeeded else 1)


@cli.command()
@options.file
@click.option("--model", help="The workers' name for the model. [default: as the file says]")
@options.name
@click.option("--priority", type=int, default=0, help="Higher runs first. [default: 0]")
@options.deadline
@options.reading
@options.request_defaults
@options.producer_settings
def submit(
    file: Path,
    model: str | None,
    name: str | None,
    priority: int,
    deadline: datetime | timedelta | None,
    reading: Values,
    defaults: Values,
    given: Values,
) -> None:
    """Store a file as a batch for the workers, and print its id."""
    from batchmill.client import Client
    from batchmill.store.spool import Spool
    from batchmill.store.submissions import Terms

    terms = Terms(priority, deadline)
    source = _input_file(file, None if model is None else _alias(model), defaults, reading)
    with Client(**given) as client, Spool() as spool:
        source.read(spool.add)
        click.echo(client._submit_spool(spool, name, terms).id)


@cli.command()
@options.model
@options.alias
@options.gpu
@options.executor_options
@options.service_options
@options.worker_settings
def worker(
    model: str, alias: str | None, gpu: str | None, executor: Values, service: Values, given: Values
) -> None:
    """Serve one model's jobs until Ctrl-C or SIGTERM."""
    _require_worker_extra("worker")
    from batchmill.settings import load_settings
    from batchmill_worker.executor.protocol import Options
    from batchmill_worker.rack import serve_all
    from batchmill_worker.service import Service, check_servers, serve
    from batchmill_worker.startup import plan_posts

    start_logging(timestamps=True)
    settings = load_settings(**given)
    with suppress(KeyboardInterrupt):
        check_servers(settings)
        posts = plan_posts(settings, model, _alias(model, alias), Options(**executor), gpu)
        if gpu == "all":
            serve_all(posts, Service(**service))
        else:
            serve(posts[0], Service(**service))


@cli.command()
@click.argument("batch", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.reader_settings
def status(batch: str | None, as_json: bool, given: Values) -> None:
    """Show one batch, or the recent batches and the workers."""
    from batchmill.cli.status import show_batch, show_overview
    from batchmill.store import controls, progress

    with _database(given) as database:
        batch_id = None if batch is None else progress.find_batch(database, batch)
        controls.expire_overdue(database, batch_id)
        if batch_id is None:
            show_overview(progress.overview(database), as_json)
        else:
            show_batch(progress.of_batch(database, batch_id), as_json)


@cli.command()
@click.argument("batch")
@options.output
@options.output_format
@options.reader_settings
def results(batch: str, output: Path | None, file_format: str | None, given: Values) -> None:
    """Export a batch's results so far, in input order."""
    from batchmill.formats.export import Export
    from batchmill.store import progress
    from batchmill.store.results import in_input_order

    with _database(given) as database:
        export = Export(output, file_format, keep=[Path(database.location)])
        batch_id = progress.find_batch(database, batch)
        written = export.write(in_input_order(database, batch_id))
        if missing := progress.of_batch(database, batch_id).total - written:
            say(f"{counted(missing, 'job')} left out, as not yet ended")


@cli.command()
@options.file
@options.model
@options.reading
@options.chat_template
def count(file: Path, model: str, reading: Values, chat_template: str | None) -> None:
    """Count each request's prompt tokens, without generating."""
    _require_worker_extra("count")
    from batchmill.cli.count import count_file

    source = _input_file(file, _alias(model), {}, reading)
    sys.exit(0 if count_file(source, model, chat_template) else 1)


@cli.command()
@operations.target
@click.option("--max-tokens", type=int, help="Each reply's new total. [default: until the end]")
@click.option("--model", help="Do the work here and now, for a batch that `run` made.")
@options.output
@options.output_format
@options.gpu
@options.executor_options
@options.worker_settings
def extend(
    target: str,
    max_tokens: int | None,
    model: str | None,
    output: Path | None,
    file_format: str | None,
    gpu: str | None,
    executor: Values,
    given: Values,
) -> None:
    """Continue the replies that ran out of tokens or context, from where they stopped."""
    if model is None:
        if output or file_format or gpu or executor:
            raise InputError("-o and the worker's options need --model")
        operations.extend(target, max_tokens, given)
        return
    _require_worker_extra("extend --model")
    from batchmill.cli.run import extend_here
    from batchmill.formats.export import Export
    from batchmill.settings import load_settings
    from batchmill_worker.executor.protocol import Options
    from batchmill_worker.startup import plan_posts

    plan = partial(plan_posts, load_settings(**given), model, options=Options(**executor), gpu=gpu)
    with _database(given) as database:
        export = Export(output, file_format, keep=[Path(database.location)])
        succeeded = extend_here(database, target, max_tokens, plan, export)
    sys.exit(0 if succeeded else 1)


for control in (operations.wait, operations.cancel, operations.retry, operations.delete):
    cli.add_command(control)


@cli.group()
def db() -> None:
    """Look after the database."""


@db.command()
@options.reader_settings
def upgrade(given: Values) -> None:
    """Create the schema, or bring it up to date."""
    with _database(given) as database:
        database.upgrade()
        say(f"{database.location} is up to date")


@contextmanager
def _database(given: Values) -> Iterator["Database"]:
    from batchmill.settings import load_settings
    from batchmill.store.database import Database

    with closing(Database(load_settings(**given).database_url)) as database:
        yield database


def _input_file(path: Path, model: str | None, defaults: Values, reading: Values) -> "InputFile":
    from batchmill.formats.batch_input import InputFile
    from batchmill.request import check_defaults

    check_defaults(defaults)
    return InputFile(path, model, defaults, **reading)


def _alias(model: str, alias: str | None = None) -> str:
    return check_name("the model's name", default_alias(model) if alias is None else alias)


def _require_worker_extra(command: str) -> None:
    if not all(
        map(find_spec, ["llama_cpp", "gguf", "huggingface_hub", "llguidance", "psutil", "pynvml"])
    ):
        raise InputError(
            f"`batchmill {command}` needs the worker extra; in a checkout, "
            "install it with: pip install '.[worker]'"
        )
