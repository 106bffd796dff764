"""The Celery side of a worker: it takes tickets, and issues one when it has room and sees work.

`celery -A batchmill_worker.celery_app inspect active` reaches the workers through `app`.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Self

from celery import Celery
from celery.worker import WorkController, state

from batchmill.broker import WAKE_UP_TASK, Broker, queue_name
from batchmill.errors import BrokerError, DatabaseUnavailableError
from batchmill.settings import load_settings
from batchmill_worker.loop.in_flight import Claim
from batchmill_worker.loop.worker_loop import Feed

_STOP_SECONDS = 1.5
_PASS_ON_SECONDS = 0.03


class TicketDesk:
    """Runs a Celery worker in a thread. Each task claims a share of jobs and lasts as they do.

    One task waits for room at a time. While it does, the worker takes no further ticket, which
    leaves those in Redis to workers that can use them.
    """

    def __init__(self, broker: Broker, feed: Feed) -> None:
        self._feed = feed
        self._waiting = threading.Lock()
        self._failure: Exception | None = None
        self.redeemed = threading.Event()
        """Set whenever a task has made its claim, and so no longer waits."""
        app, queue = broker.app, queue_name(feed.worker.model)
        app.conf.update(
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            worker_disable_prefetch=True,
            worker_prefetch_multiplier=1,
        )
        # Pool threads look their task up in the default app. This process is batchmill's own.
        app.set_default()
        self._task = app.task(name=WAKE_UP_TASK, shared=False, lazy=False)(self._redeem)
        self._controller = _Controller(
            app=app,
            hostname=f"batchmill@{feed.worker.id}",
            queues=[queue],
            # The solo pool answers no ping during a task, and CUDA does not survive a fork.
            pool_cls="threads",
            concurrency=2 * feed.holdings.capacity + 2,
            without_mingle=True,
            without_gossip=True,
        )
        self._thread = threading.Thread(target=self._controller.start, daemon=True)

    def __enter__(self) -> Self:
        return self

    def open(self) -> None:
        self._thread.start()

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """The feed must be closed by now, or its tasks will not return."""
        state.should_stop = 0  # type: ignore[assignment]
        self._controller.wake()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)
        if self._thread.is_alive():
            # A task is stuck in a call to a server, and Python would wait for its thread at exit.
            leave = threading.Timer(0.3, os._exit, [2 if isinstance(error, Exception) else 0])
            leave.daemon = True
            leave.start()

    @property
    def has_ticket(self) -> bool:
        return self._waiting.locked()

    def check(self) -> None:
        if self._failure:
            raise self._failure
        if not self._thread.is_alive():
            raise BrokerError("the Celery worker has stopped; the log above says why")

    def _redeem(self) -> int:
        """Returns the number of jobs that this ticket brought."""
        claim = self._claim_when_there_is_room()
        self._controller.make_way(self._task.request.id)
        if not claim.size:
            # The jobs may be left to another worker, which needs a ticket; but do not spin.
            time.sleep(_PASS_ON_SECONDS)
        self.redeemed.set()
        claim.wait()
        return claim.size

    def _claim_when_there_is_room(self) -> Claim:
        if not self._waiting.acquire(blocking=False):
            return Claim(0)
        try:
            return self._feed.claim() if self._feed.holdings.wait_for_room() else Claim(0)
        except DatabaseUnavailableError as error:
            self._feed.outage.back_off(error)
            return Claim(0)
        except Exception as error:
            self._failure = error
            return Claim(0)
        finally:
            self._waiting.release()


class _Controller(WorkController):
    """A Celery worker that fetches a task only when every other has made way."""

    def on_before_init(self, **_: Any) -> None:
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._made_way: set[str | None] = set()

    @property
    def max_concurrency(self) -> int:
        """With `worker_disable_prefetch`, Celery fetches only while it has fewer tasks."""
        self._made_way -= {task for task in self._made_way.copy() if task not in state.requests}
        return len(self._made_way) + 1

    @max_concurrency.setter
    def max_concurrency(self, _: int | None) -> None:
        """Celery sets it for its autoscaler, which is not used."""

    def make_way(self, task_id: str | None) -> None:
        self._made_way.add(task_id)
        self.wake()

    def wake(self) -> None:
        """Celery looks at the limit between events, and would otherwise sleep for a second."""
        with suppress(BlockingIOError):
            self._button.send(b"!")

    def register_with_event_loop(self, hub: Any) -> None:
        super().register_with_event_loop(hub)
        hub.add_reader(self._bell.fileno(), self._bell.recv, 4096)


def __getattr__(name: str) -> Celery:
    if name != "app":
        raise AttributeError(name)
    return Broker(load_settings().broker_url).app
