"""The executor process: set up once, then step for as long as there is work."""

import fcntl
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from batchmill.attempt import Assignment
from batchmill_worker.executor.engine import Engine
from batchmill_worker.executor.errors import CUDA_ADVICE, SetupError
from batchmill_worker.executor.intake import Intake, Prepared
from batchmill_worker.executor.llama import bindings
from batchmill_worker.executor.llama.machine import this_machine
from batchmill_worker.executor.llama.sizing import choose_sizes
from batchmill_worker.protocol import Ready, Refused, Report, Setup, Withdrawal

_REPORT_SECONDS = 0.5
# The longest that a step waits for the interpreter when a lull ends.
_SWITCH_SECONDS = 0.0002

_Inbox = SimpleQueue[Prepared | Withdrawal]


def set_up(setup: Setup) -> tuple[Ready, Intake, Engine]:
    gpus = bindings.detect_gpus()
    _check_gpus(len(setup.gpus), len(gpus))
    model = bindings.Model(setup.model_path)
    machine = this_machine([gpu.free_bytes() for gpu in gpus])
    options = setup.options
    sizes = choose_sizes(options, machine, model.trained_context, model.footprint(options.kv_type))
    context = bindings.Context(model, sizes)
    engine = Engine(context, sizes, prefix_reuse=options.prefix_reuse, drafts=options.drafts)
    ready = Ready([gpu.name for gpu in gpus], sizes, model.trained_context)
    template = options.chat_template or model.chat_template
    return ready, Intake(model.vocabulary, template, sizes.context), engine


def _check_gpus(wanted: int, found: int) -> None:
    if wanted and not found:
        raise SetupError(f"llama.cpp sees no GPU; {CUDA_ADVICE}")
    if wanted and found != wanted:
        raise SetupError(f"llama.cpp sees {found} GPUs, not the {wanted} asked for; {CUDA_ADVICE}")


def serve(pipe: Connection) -> None:
    setup: Setup = pipe.recv()
    # Reading has a thread to itself, so that the worker never waits to send.
    received: SimpleQueue[list[Assignment] | Withdrawal] = SimpleQueue()
    _forever(lambda: received.put(pipe.recv()))
    try:
        ready, intake, engine = set_up(setup)
    except SetupError as error:
        pipe.send(Refused(str(error)))
        return
    pipe.send(ready)
    # So has tokenizing. It starts each job in a lull, since it would else take the interpreter
    # at each of a step's many calls into C.
    sys.setswitchinterval(_SWITCH_SECONDS)
    prepared: _Inbox = SimpleQueue()

    def prepare() -> None:
        if isinstance(message := received.get(), Withdrawal):
            prepared.put(message)
        else:
            prepared.put(intake.prepare(job for job in message if engine.lull.wait()))

    _forever(prepare)
    _work(engine, prepared, pipe, setup.checkpoint_seconds)


def _work(engine: Engine, inbox: _Inbox, pipe: Connection, checkpoint_seconds: float) -> None:
    reported_at = checkpointed_at = time.monotonic()
    while True:
        report = Report()
        if not engine.jobs:
            engine.lull.set()
        if engine.jobs and inbox.empty():
            report.outcomes = engine.step()
        elif isinstance(message := inbox.get(), Withdrawal):
            report.checkpoints, report.withdrawn = engine.withdraw(set(message.keys))
        else:
            jobs, report.outcomes, forced_tokens = message
            engine.generated_tokens += forced_tokens
            engine.add(jobs)
        now = time.monotonic()
        if now - checkpointed_at >= checkpoint_seconds:
            report.checkpoints += engine.checkpoints()
            checkpointed_at = now
        if report.checkpoints or report.departures() or now - reported_at >= _REPORT_SECONDS:
            report.generated_tokens, engine.generated_tokens = engine.generated_tokens, 0
            report.waiting = engine.without_slot()
            report.kv_used = engine.scheduler.cache.used
            pipe.send(report)
            reported_at = now


def _forever(action: Callable[[], None]) -> None:
    def repeat() -> None:
        while True:
            action()

    threading.Thread(target=_then_exit, args=(repeat,), daemon=True).start()


def _then_exit(work: Callable[[], None]) -> NoReturn:
    """When any thread stops, so does the process, at once: it holds nothing that needs saving."""
    try:
        work()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main() -> NoReturn:
    # Standard input closes with the worker. The kernel then kills this process, even if stuck.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    # Slurm and systemd signal every process of a job, and the worker still needs a last checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _then_exit(lambda: serve(Connection(int(sys.argv[1]))))
