"""The executor process: set up once, then step for as long as there is work."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from batchmill.request import Assignment
from batchmill.result import Outcome
from batchmill_worker.executor import llama
from batchmill_worker.executor.engine import Engine
from batchmill_worker.executor.errors import SetupError
from batchmill_worker.executor.intake import Intake
from batchmill_worker.executor.protocol import Ready, Refused, Report, Setup
from batchmill_worker.executor.sequence import Sequence
from batchmill_worker.executor.sizing import choose_sizes, this_machine

_REPORT_SECONDS = 0.5


def set_up(setup: Setup) -> tuple[Ready, Intake, Engine]:
    gpus = llama.detect_gpus()
    model = llama.Model(setup.model_path)
    machine = this_machine([gpu.free_bytes() for gpu in gpus])
    sizes = choose_sizes(setup.options, machine, model.trained_context, model.cell_bytes())
    engine = Engine(llama.Context(model, sizes), sizes, prefix_reuse=setup.options.prefix_reuse)
    ready = Ready(" + ".join(gpu.name for gpu in gpus) or "CPU", sizes, model.trained_context)
    return ready, Intake(model, sizes.context), engine


def serve(pipe: Connection) -> None:
    setup: Setup = pipe.recv()
    # Reading has a thread to itself, so the process ends with its worker whatever it is doing.
    received: SimpleQueue[list[Assignment]] = SimpleQueue()
    _forever(lambda: received.put(pipe.recv()))
    try:
        ready, intake, engine = set_up(setup)
    except SetupError as error:
        pipe.send(Refused(str(error)))
        return
    pipe.send(ready)
    # So has tokenizing, which would otherwise stall the steps.
    prepared: SimpleQueue[tuple[list[Sequence], list[Outcome]]] = SimpleQueue()
    _forever(lambda: prepared.put(intake.prepare(received.get())))
    reported_at, reported_tokens = time.monotonic(), 0
    while True:
        if engine.scheduler.has_work and prepared.empty():
            outcomes = engine.step()
        else:
            sequences, outcomes = prepared.get()
            engine.scheduler.add(sequences)
        if outcomes or time.monotonic() - reported_at >= _REPORT_SECONDS:
            pipe.send(Report(outcomes, engine.generated_tokens - reported_tokens))
            reported_at, reported_tokens = time.monotonic(), engine.generated_tokens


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
    _then_exit(lambda: serve(Connection(int(sys.argv[1]))))
