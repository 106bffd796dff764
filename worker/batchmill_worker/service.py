"""`batchmill worker`: serve one model's queue until told to stop."""

import logging
import time
from contextlib import ExitStack, closing, suppress

from batchmill.dispatch import Broker
from batchmill.errors import BrokerError, DatabaseError
from batchmill.settings import Settings
from batchmill.store.database import Database
from batchmill.store.outcomes import Ended
from batchmill_worker.celery_app import TicketDesk
from batchmill_worker.executor.protocol import Options
from batchmill_worker.feed import Feed
from batchmill_worker.models import resolve_model
from batchmill_worker.startup import start_executor

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_BACK_OFF_SECONDS = 2


def serve(settings: Settings, model: str, alias: str, options: Options) -> None:
    """Runs until `KeyboardInterrupt`, then hands back the jobs that have not ended."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(settings.database_url)))
        broker = stack.enter_context(closing(Broker(settings.broker_url)))
        database.check()
        broker.check()
        model_file = resolve_model(model)

        def announce(ended: list[Ended]) -> None:
            # Clients that hear nothing find their results at the next poll.
            with suppress(BrokerError):
                broker.announce({topic for job in ended for topic in job if topic})

        feed = Feed(
            database,
            stack.enter_context(start_executor(model_file, alias, options)),
            model=alias,
            fingerprint=model_file.fingerprint,
            lease_seconds=settings.lease_seconds,
            on_ended=announce,
        )
        with TicketDesk(broker, feed) as desk, feed:
            logger.info("worker %s is ready", feed.worker.id)
            while True:
                _keep_a_ticket_out(broker, feed, desk)


def _keep_a_ticket_out(broker: Broker, feed: Feed, desk: TicketDesk) -> None:
    """This one rule continues a batch, and mends an emptied Redis and a dead worker alike."""
    feed.check()
    desk.check()
    desk.claimed.clear()
    try:
        if not desk.has_ticket and feed.sees_work():
            broker.issue_ticket(feed.worker.model)
    except (BrokerError, DatabaseError) as error:
        logger.warning("%s; trying again", error)
        time.sleep(_BACK_OFF_SECONDS)
    desk.claimed.wait(_POLL_SECONDS)
