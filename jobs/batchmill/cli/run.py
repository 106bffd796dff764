"""`batchmill run`: store a file, work on it, export it and sum it up."""

import hashlib
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from batchmill.cli.meter import Meter
from batchmill.cli.summary import say_summary
from batchmill.client import reading
from batchmill.client.connections import Connections
from batchmill.client.submitting import submit_spool
from batchmill.errors import InputError
from batchmill.exports.export import Export
from batchmill.inputs.input_file import InputFile
from batchmill.store.queue import controls
from batchmill.store.read import progress, results
from batchmill.store.submit import submissions
from batchmill.store.submit.spool import Spool
from batchmill.store.submit.submissions import Terms
from batchmill.terminal import counted, say
from batchmill_worker.config import WorkerConfig, start_executor
from batchmill_worker.local import work_until_done
from batchmill_worker.loop.worker_loop import WorkerLoop
from batchmill_worker.protocol import Options
from batchmill_worker.supervision.supervisor import Supervisor

_NOTHING_LEFT = "nothing was left to do"


def run_file(
    connections: Connections,
    source: InputFile,
    plan: Callable[[], list[WorkerConfig]],
    name: str | None,
    export: Export,
) -> bool:
    """True when every job succeeded. `plan` may download a model, so the file is read first."""
    database = connections.database
    speed = _NOTHING_LEFT
    with ExitStack() as stack:
        spool = stack.enter_context(Spool())
        source.read(spool)
        database.check("producer")
        configs = [
            replace(config, options=replace(config.options, total_choices=spool.choices))
            for config in plan()
        ]
        key = _key(spool, configs[0].fingerprint, name, configs[0].options)
        batch_id = submissions.find_existing(database, name, key)
        if batch_id is None or not results.is_done(database, batch_id):
            # The model is loaded first, so that a bad one leaves no batch behind.
            executors = [stack.enter_context(start_executor(config)) for config in configs]
            batch_id = submit_spool(connections, spool, name, Terms(private=True), key=key)
            speed = _work(connections, batch_id, configs, executors)
    return _conclude(connections, batch_id, speed, export)


def extend_here(
    connections: Connections,
    batch: str,
    max_tokens: int | None,
    plan: Callable[[str], list[WorkerConfig]],
    export: Export,
) -> bool:
    """True when every job succeeded. `plan` takes the model's alias."""
    database = connections.database
    batch_id = progress.find_batch(database, batch)
    reading.check_export(connections, batch_id, export)
    partition, *_ = controls.partitions_of(database, batch_id)
    if not partition.private:
        raise InputError(f"{batch} was submitted for workers, who extend it too; leave out --model")
    configs = plan(partition.model)
    if results.fingerprint_of(database, batch_id) not in (None, configs[0].fingerprint):
        raise InputError(f"{batch} was made with other weights or another chat template")
    speed = _NOTHING_LEFT
    with ExitStack() as stack:
        executors = [stack.enter_context(start_executor(config)) for config in configs]
        controls.extend(database, batch_id, max_tokens)
        if not results.is_done(database, batch_id):
            speed = _work(connections, batch_id, configs, executors)
    return _conclude(connections, batch_id, speed, export)


def _key(spool: Spool, fingerprint: str, name: str | None, options: Options) -> str:
    """What makes two runs the same batch. Options that only set the pace are left out."""
    # Where no context is given, the size of the cache bounds it.
    parts = [
        spool.digest(),
        fingerprint,
        name,
        options.context or options.kv_cache,
        options.prefix_reuse,
        options.kv_type,
    ]
    return "run:" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _work(
    connections: Connections,
    batch_id: str,
    configs: list[WorkerConfig],
    executors: list[Supervisor],
) -> str:
    """Returns the speed, in words."""
    loops = [WorkerLoop(*pair, batch_id=batch_id) for pair in zip(configs, executors, strict=True)]
    status = reading.batch_status(connections, batch_id)
    left = status.queued + status.running
    say(
        f"{batch_id}: {counted(left, 'job')} to do"
        + f" of {status.total:,}" * (left < status.total)
    )
    try:
        with Meter(status) as meter:
            work_until_done(batch_id, loops, meter.count)
            return meter.speed()
    except KeyboardInterrupt:
        say("interrupted; the work so far is stored, and the same command goes on from it")
        raise


def _conclude(connections: Connections, batch_id: str, speed: str, export: Export) -> bool:
    places = f"the `results` view of {connections.database.location}"
    # A terminal is no place for a whole batch.
    if export.path or not sys.stdout.isatty():
        reading.export_batch(connections, batch_id, export)
        places = f"{export.path or 'standard output'}, and {places}"
    else:
        places += f"; export them with `batchmill results {batch_id} -o FILE.csv`"
    status = reading.batch_status(connections, batch_id)
    say_summary(connections.database, status, [("speed", speed), ("results", places)])
    return status.succeeded == status.total
