"""`batchmill run`: work on one batch in this process, with no broker."""

import time
from collections.abc import Callable

from batchmill.result import BatchStatus
from batchmill.store import progress
from batchmill.store.database import Database
from batchmill_worker.feed import Feed

_WATCH_SECONDS = 0.25


def work_until_done(
    database: Database, batch_id: str, feed: Feed, watch: Callable[[BatchStatus, int], None]
) -> None:
    """`watch` is given the batch's status and the tokens generated so far, now and then."""
    while True:
        status = progress.of_batch(database, batch_id)
        watch(status, feed.generated_tokens)
        if status.done:
            return
        next_watch = time.monotonic() + _WATCH_SECONDS
        while (left := next_watch - time.monotonic()) > 0:
            feed.check()
            if feed.wait_for_room(left) and not (status.queued and feed.claim().size):
                # The last jobs are running, here or elsewhere.
                feed.wait_for_change(left)
                break
