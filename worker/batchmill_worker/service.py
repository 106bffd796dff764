"""`batchmill worker`: serve one model's queue until told to stop."""

import logging
import time
from contextlib import closing, suppress
from dataclasses import dataclass

from batchmill.broker import Broker
from batchmill.errors import BrokerError, DatabaseUnavailableError
from batchmill.settings import Settings
from batchmill.store.db.database import Database
from batchmill.store.queue import claims
from batchmill.store.queue.changes import Ended
from batchmill_worker.celery_app import TicketDesk
from batchmill_worker.config import WorkerConfig, start_executor
from batchmill_worker.loop.outage import Outage
from batchmill_worker.loop.worker_loop import Feed
from batchmill_worker.metrics import serve_metrics

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# Long enough for a busy worker to notice this one and share its jobs, or to fall silent.
_IDLE_SECONDS = 3


@dataclass(frozen=True, slots=True)
class Service:
    exit_when_idle: bool = False
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None


def check_servers(settings: Settings) -> None:
    """Before a model is downloaded or loaded, which may take minutes."""
    with closing(Database(settings.database_url)) as database:
        database.check()
    with closing(Broker(settings.broker_url)) as broker:
        broker.check()


def serve(config: WorkerConfig, service: Service) -> None:
    """Runs until `KeyboardInterrupt`, then checkpoints its jobs and hands them back."""
    with closing(Broker(config.settings.broker_url)) as broker, start_executor(config) as executor:
        feed = Feed(config, executor, on_ended=lambda ended: _announce(broker, ended))
        if service.metrics_port:
            serve_metrics(feed, service.metrics_host, service.metrics_port)
        with TicketDesk(broker, feed) as desk, feed:
            desk.open()
            logger.info("worker %s is ready", feed.worker.id)
            _keep_a_ticket_out(broker, feed, desk, service.exit_when_idle)
            logger.info("nothing is waiting; exiting")


def _announce(broker: Broker, ended: list[Ended]) -> None:
    # An error's message may quote the prompt, so only its code is logged.
    logger.info(", ".join(f"{j.job_id} {j.error.code if j.error else j.status}" for j in ended))
    # Clients that hear nothing find their results at the next poll.
    with suppress(BrokerError):
        broker.announce({topic for job in ended for topic in (job.job_id, job.batch_id) if topic})


def _keep_a_ticket_out(broker: Broker, feed: Feed, desk: TicketDesk, until_idle: bool) -> None:
    """This one rule continues a batch, and mends an emptied Redis and a dead worker alike."""
    redis_outage = Outage()
    busy_at = time.monotonic()
    while not until_idle or time.monotonic() - busy_at < _IDLE_SECONDS:
        feed.check()
        desk.check()
        desk.redeemed.clear()
        idle = False
        try:
            if not desk.has_ticket and feed.sees_work():
                broker.send_wake_up(feed.worker.model)
            elif until_idle:
                idle = _nothing_is_coming(feed)
        except BrokerError as error:
            redis_outage.back_off(error)
        except DatabaseUnavailableError as error:
            feed.outage.back_off(error)
        if desk.redeemed.wait(_POLL_SECONDS) or not idle:
            busy_at = time.monotonic()


def _nothing_is_coming(feed: Feed) -> bool:
    """The jobs of a worker that has fallen silent will soon need another."""
    if len(feed.holdings):
        return False
    return not any(
        peer.held and peer.is_silent for peer in claims.peers(feed.database, feed.worker)
    )
