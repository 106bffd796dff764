"""`batchmill run`: work on one batch in this process, with no broker."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from batchmill.result import BatchStatus
from batchmill.store.read import progress
from batchmill_worker.loop.worker_loop import WorkerLoop

# Each look takes a core from a step on a CPU.
_WATCH_SECONDS = 0.5
_IDLE_SECONDS = 0.05


def work_until_done(
    batch_id: str, loops: list[WorkerLoop], watch: Callable[[BatchStatus, int], None]
) -> None:
    """`watch` is given the batch's status and the tokens generated so far, now and then."""
    first = loops[0]
    with ExitStack() as stack:
        for loop in loops:
            stack.enter_context(loop)
        for loop in loops:
            # All begin to withdraw their jobs before the first is waited for.
            stack.callback(loop.in_flight.close)
            loop.spawn(loop.claimer.poll)
        while True:
            with first.outage.tolerated():
                status = progress.of_batch(first.database, batch_id)
                watch(status, sum(loop.activity.generated_tokens for loop in loops))
                if status.done:
                    return
            for loop in loops:
                loop.check()
            if len(first.in_flight):
                first.in_flight.wait_until_empty(_WATCH_SECONDS)
            else:
                time.sleep(_IDLE_SECONDS)
