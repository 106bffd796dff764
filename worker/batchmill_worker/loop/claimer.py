"""Claim jobs in SQL whenever the worker has room."""

import time
from collections.abc import Callable

from batchmill.attempt import AttemptKey
from batchmill.store.db.database import Database
from batchmill.store.queue import claims
from batchmill.store.queue.leases import Worker
from batchmill_worker.loop.in_flight import InFlight
from batchmill_worker.loop.outage import Outage

_POLL_SECONDS = 0.25
_TURN_SECONDS = 0.05


class Claimer:
    def __init__(
        self, database: Database, worker: Worker, in_flight: InFlight, outage: Outage
    ) -> None:
        self._database = database
        self._worker = worker
        self._in_flight = in_flight
        self._outage = outage

    def sees_work(self) -> bool:
        return claims.top_priority(self._database, self._worker) is not None

    def claim(self) -> list[AttemptKey]:
        """Wait for room, and claim once. Returns the jobs that it got."""
        in_flight = self._in_flight
        in_flight.wait_for_room()
        with self._outage.tolerated(), in_flight.claiming:
            room, held = in_flight.room(), len(in_flight)
            if room.count:
                jobs = claims.claim(
                    self._database, self._worker, room.count, held=held, priority=room.priority
                )
                return in_flight.add(jobs)
        return []

    def poll(self, until: Callable[[], bool] = lambda: False) -> None:
        """Keep claiming, with no wake-up messages."""
        while self._in_flight.wait_for_room() and not until():
            with self._outage.tolerated():
                if not (self.sees_work() and self.claim()):
                    time.sleep(_POLL_SECONDS)
                elif len(self._in_flight) < self._in_flight.parallel:
                    # It was held to its share, so others get the time to take theirs.
                    time.sleep(_TURN_SECONDS)
