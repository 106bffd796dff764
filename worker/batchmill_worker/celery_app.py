"""The Celery side of a worker, which claims jobs for each wake-up message.

`celery -A batchmill_worker.celery_app inspect active` reaches the workers through `app`.
"""

import socket
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any, Self

from celery import Celery
from celery.worker import WorkController, state

from batchmill.attempt import AttemptKey
from batchmill.broker import WAKE_UP_TASK, Broker, queue_name
from batchmill.errors import BrokerError
from batchmill.settings import load_settings
from batchmill_worker.loop.worker_loop import WorkerLoop

_STOP_SECONDS = 1.5
_PASS_ON_SECONDS = 0.03


class CeleryWorker:
    """Runs in a thread. Each task waits for room, claims some jobs, and lasts as long as they do.

    While one task waits for room, the worker takes no further message, which leaves those in Redis
    to workers that can use them.
    """

    def __init__(self, broker: Broker, loop: WorkerLoop) -> None:
        self._loop = loop
        self._claiming = threading.Lock()
        self._closed: Future[Any] = Future()
        self.wake_ups = 0
        """How many messages have led to a claim."""
        self.has_claimed = threading.Event()
        """Set after each, when the worker is ready for the next message."""
        app, queue = broker.app, queue_name(loop.worker.model)
        app.conf.update(
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            worker_disable_prefetch=True,
            worker_prefetch_multiplier=1,
        )
        # Pool threads look their task up in the default app. This process is batchmill's own.
        app.set_default()
        self._task = app.task(name=WAKE_UP_TASK, shared=False, lazy=False)(self._wake_up)
        self._controller = _Controller(
            app=app,
            hostname=f"batchmill@{loop.worker.id}",
            queues=[queue],
            # The solo pool answers no ping during a task, and CUDA does not survive a fork.
            pool_cls="threads",
            concurrency=2 * loop.in_flight.capacity + 2,
            without_mingle=True,
            without_gossip=True,
        )
        self._thread = threading.Thread(target=self._controller.start, daemon=True)

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        """The worker loop must be closed by now, or the tasks will not return."""
        self._closed.set_result(None)
        state.should_stop = 0  # type: ignore[assignment]
        self._controller.wake()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)

    @property
    def is_claiming(self) -> bool:
        return self._claiming.locked()

    def check(self) -> None:
        if not self._thread.is_alive():
            raise BrokerError("the Celery worker has stopped; the log above says why")

    def _wake_up(self) -> int:
        """Returns the number of jobs that this message brought."""
        jobs = self._claim()
        self._controller.make_way(self._task.request.id)
        if not jobs:
            # The jobs may be left to another worker, which needs a message; but do not spin.
            time.sleep(_PASS_ON_SECONDS)
        self.has_claimed.set()
        self._loop.in_flight.wait_until_gone(jobs)
        return len(jobs)

    def _claim(self) -> list[AttemptKey]:
        if not self._claiming.acquire(blocking=False):
            return []
        try:
            # Python waits for the pool's threads at exit, so none of them may block in SQL.
            claimed: Future[list[AttemptKey]] = Future()
            self._loop.spawn(lambda: claimed.set_result(self._loop.claimer.claim()))
            wait([claimed, self._closed], return_when=FIRST_COMPLETED)
            self.wake_ups += 1
            return claimed.result() if claimed.done() else []
        finally:
            self._claiming.release()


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
