"""The commands and their options. Each imports what it needs, so `--help` stays quick."""

import gc
import os
import sys
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchmill.cli import operations, options, reports
from batchmill.cli.options import Values
from batchmill.errors import BatchmillError, InputError, RefusedFileError
from batchmill.names import check_name, default_alias
from batchmill.terminal import interrupt_once, say, start_logging

if TYPE_CHECKING:
    from batchmill.client.connections import Connections
    from batchmill.inputs.input_file import InputFile

_REFUSED, _INTERRUPTED = 2, 130


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        start_logging()
        interrupt_once()
        # Rows pass in pages of thousands, each of which would set off many collections.
        gc.set_threshold(50_000)
        try:
            return super().invoke(ctx)
        except BatchmillError as error:
            for fault in error.faults if isinstance(error, RefusedFileError) else [str(error)]:
                say(f"error: {fault}")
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
@options.output_format()
@options.name
@options.alias
@options.reading
@options.schema
@options.dry_run
@options.request_defaults
@options.gpu
@options.executor_options
@options.run_settings
def run(
    file: Path,
    model: str,
    output: Path | None,
    output_format: str | None,
    name: str | None,
    alias: str | None,
    reading: Values,
    schema: object,
    dry_run: bool,
    defaults: Values,
    gpu: str | None,
    executor: Values,
    given: Values,
) -> None:
    """Run a file from start to end, with no servers.

    The same command again does only what is left.
    """
    _require_worker_extra("run")
    if gpu is None and not dry_run:
        from batchmill_worker.supervision.child import spawn_early

        spawn_early()
    from batchmill.cli.count import preview
    from batchmill.cli.run import run_file
    from batchmill.exports.export import Export
    from batchmill.settings import load_settings
    from batchmill_worker.config import plan_workers
    from batchmill_worker.protocol import Options

    alias = _alias(model, alias)
    source = _input_file(file, alias, defaults, reading, schema)
    plan = partial(plan_workers, load_settings(**given), model, alias, Options(**executor), gpu)
    with _without_broker(given) as connections:
        read = Path("/dev/stdin") if str(file) == "-" else file
        export = Export(
            output, output_format, keep=[read, Path(model), Path(connections.database.location)]
        )
        if dry_run:
            sys.exit(0 if preview(source, model, executor.get("chat_template")) else 1)
        succeeded = run_file(connections, source, plan, name, export)
    sys.exit(0 if succeeded else 1)


@cli.command()
@options.file
@click.option("--model", help="The workers' name for the model. [default: as the file says]")
@options.name
@click.option("--priority", type=int, default=0, help="Higher runs first. [default: 0]")
@options.deadline
@options.strict_model
@click.option("--idempotency-key", help="A repeat under this key gives the first batch's id.")
@options.reading
@options.schema
@options.dry_run
@options.request_defaults
@options.producer_settings
def submit(
    file: Path,
    model: str | None,
    name: str | None,
    priority: int,
    deadline: datetime | timedelta | None,
    strict_model: bool,
    idempotency_key: str | None,
    reading: Values,
    schema: object,
    dry_run: bool,
    defaults: Values,
    given: Values,
) -> None:
    """Store a file as a batch for the workers, and print its id."""
    from batchmill.cli.count import preview
    from batchmill.client.connections import Connections
    from batchmill.client.submitting import submit_spool
    from batchmill.store.submit.spool import Spool
    from batchmill.store.submit.submissions import Terms

    terms = Terms(priority, deadline, strict_model=strict_model)
    source = _input_file(file, None if model is None else _alias(model), defaults, reading, schema)
    if dry_run:
        # Most often it is only a name, whose vocabulary the workers alone have.
        is_model = model and ("/" in model or Path(model).exists()) and _has_worker_extra()
        sys.exit(0 if preview(source, model if is_model else None, None) else 1)
    with Connections.checked(**given) as connections, Spool() as spool:
        source.read(spool)
        click.echo(submit_spool(connections, spool, name, terms, idempotency_key))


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
    from batchmill_worker.launcher import launch
    from batchmill_worker.protocol import Options
    from batchmill_worker.service import Service

    start_logging(timestamps=True)
    settings, alias = load_settings(**given), _alias(model, alias)
    with suppress(KeyboardInterrupt):
        launch(settings, model, alias, Options(**executor), gpu, Service(**service))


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
@options.output_format("--format")
@options.gpu
@options.executor_options
@options.worker_settings
def extend(
    target: str,
    max_tokens: int | None,
    model: str | None,
    output: Path | None,
    output_format: str | None,
    gpu: str | None,
    executor: Values,
    given: Values,
) -> None:
    """Continue the replies that ran out of tokens or context, from where they stopped."""
    if model is None:
        if output or output_format or gpu or executor:
            raise InputError("-o and the worker's options need --model")
        operations.extend(target, max_tokens, given)
        return
    _require_worker_extra("extend --model")
    from batchmill.cli.run import extend_here
    from batchmill.exports.export import Export
    from batchmill.settings import load_settings
    from batchmill_worker.config import plan_workers
    from batchmill_worker.protocol import Options

    plan = partial(
        plan_workers, load_settings(**given), model, options=Options(**executor), gpu=gpu
    )
    with _without_broker(given) as connections:
        export = Export(
            output, output_format, keep=[Path(model), Path(connections.database.location)]
        )
        succeeded = extend_here(connections, target, max_tokens, plan, export)
    sys.exit(0 if succeeded else 1)


@cli.command()
@click.option("--model", help="Also load this model, check its replies and measure its speed.")
@options.gpu
@options.executor_options
@options.producer_settings
def doctor(model: str | None, gpu: str | None, executor: Values, given: Values) -> None:
    """Check the build, the devices and the servers, and print a report."""
    if model:
        _require_worker_extra("doctor --model")
    elif gpu or executor.keys() - {"kernels"}:
        raise InputError("the worker's options need --model")
    from batchmill.cli.doctor import examine
    from batchmill.settings import load_settings

    is_well = examine(load_settings(**given), model, gpu, executor, has_worker=_has_worker_extra())
    sys.exit(0 if is_well else 1)


for command in (
    *(reports.status, reports.results, reports.wait),
    *(operations.cancel, operations.retry, operations.delete),
):
    cli.add_command(command)


@cli.group()
def db() -> None:
    """Look after the database."""


@db.command()
@options.reader_settings
def upgrade(given: Values) -> None:
    """Create the schema, or bring it up to date."""
    with _without_broker(given) as connections:
        connections.database.upgrade()
        say(f"{connections.database.location} is up to date")


def _without_broker(given: Values) -> "Connections":
    from batchmill.client.connections import Connections
    from batchmill.settings import load_settings

    return Connections(load_settings(**given))


def _input_file(
    path: Path, model: str | None, defaults: Values, reading: Values, schema: object = None
) -> "InputFile":
    from batchmill.inputs.input_file import InputFile
    from batchmill.request import check_defaults

    return InputFile(path, model, check_defaults(defaults | {"response_format": schema}), **reading)


def _alias(model: str, alias: str | None = None) -> str:
    return check_name("the model's name", default_alias(model) if alias is None else alias)


def _has_worker_extra() -> bool:
    modules = ["llama_cpp", "gguf", "huggingface_hub", "llguidance", "psutil", "pynvml"]
    return all(map(find_spec, modules))


def _require_worker_extra(command: str) -> None:
    if not _has_worker_extra():
        raise InputError(
            f"`batchmill {command}` needs the worker extra; in a checkout, "
            "install it with: pip install '.[worker]'"
        )
