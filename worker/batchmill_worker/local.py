"""`batchmill run`: work on one batch in this process, with no broker."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from batchmill.errors import DatabaseUnavailableError
from batchmill.result import BatchStatus
from batchmill.store.read import progress
from batchmill_worker.loop.worker_loop import Feed

# Each look takes a core from a step on a CPU.
_WATCH_SECONDS = 0.5
_IDLE_SECONDS, _CLAIM_SECONDS = 0.05, 0.25


def work_until_done(
    batch_id: str, feeds: list[Feed], watch: Callable[[BatchStatus, int], None]
) -> None:
    """`watch` is given the batch's status and the tokens generated so far, now and then."""
    with ExitStack() as stack:
        for feed in feeds:
            stack.enter_context(feed)
        for feed in feeds:
            stack.callback(feed.begin_leaving)
            feed.spawn(partial(_keep_claiming, feed))
        while not _is_done(batch_id, feeds, watch):
            for feed in feeds:
                feed.check()
            if len(feeds[0].holdings):
                feeds[0].holdings.wait_until_empty(_WATCH_SECONDS)
            else:
                time.sleep(_IDLE_SECONDS)


def _is_done(batch_id: str, feeds: list[Feed], watch: Callable[[BatchStatus, int], None]) -> bool:
    try:
        status = progress.of_batch(feeds[0].database, batch_id)
    except DatabaseUnavailableError as error:
        feeds[0].outage.back_off(error)
        return False
    watch(status, sum(feed.activity.generated_tokens for feed in feeds))
    return status.done


def _keep_claiming(feed: Feed) -> None:
    while feed.holdings.wait_for_room():
        try:
            if not (feed.sees_work() and feed.claim().size):
                time.sleep(_CLAIM_SECONDS)
            elif len(feed.holdings) < feed.holdings.parallel:
                # It was held to its share, so others get the time to take theirs.
                time.sleep(_IDLE_SECONDS)
        except DatabaseUnavailableError as error:
            feed.outage.back_off(error)
