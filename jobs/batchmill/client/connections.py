"""One client's database and broker, which its handles share."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

from batchmill.broker import Broker
from batchmill.client.patience import Pause
from batchmill.client.watcher import Watcher
from batchmill.errors import BrokerError
from batchmill.settings import Settings
from batchmill.store.db.database import Database

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Link:
    def __init__(self, settings: Settings) -> None:
        self.database = Database(settings.database_url)
        self._broker_url = settings.broker_url
        self._by_process: dict[int, tuple[Broker, Watcher]] = {}
        self._warned_of_broker = False
        self._own()

    @property
    def watcher(self) -> Watcher:
        return self._own()[1]

    def close(self) -> None:
        self._own()[0].close()
        self.database.close()

    def wake_workers(self, models: Iterable[str]) -> None:
        """The jobs are safe in SQL by now. To raise would only invite submitting them twice."""
        try:
            for model in models:
                self._own()[0].send_wake_up(model)
        except BrokerError as error:
            if not self._warned_of_broker:
                logger.warning("%s; the work is stored, and starts when workers reach Redis", error)
            self._warned_of_broker = True
        else:
            self._warned_of_broker = False

    def follow(self, topic: str, steps: Iterator[T | Pause]) -> Iterator[T]:
        """Sleep through each pause, or until `topic` is announced."""
        with self._own()[0].listen(topic) as listener:
            for step in steps:
                if isinstance(step, Pause):
                    listener.wait(step.at_most)
                else:
                    yield step

    def _own(self) -> tuple[Broker, Watcher]:
        """After a fork, the parent's are kept unused: to close them would cut the parent off."""
        if (own := self._by_process.get(pid := os.getpid())) is None:
            broker = Broker(self._broker_url)
            own = self._by_process.setdefault(pid, (broker, Watcher(self.database, broker)))
        return own
