"""The jobs that a worker holds, and how many more it may take."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from batchmill.attempt import Assignment, AttemptKey


class Claim:
    """The jobs of one claim, for whoever waits until they have all left the worker."""

    def __init__(self, size: int) -> None:
        self.size = self._left = size
        self._gone = threading.Event()

    def count_down(self) -> None:
        self._left -= 1
        if not self._left:
            self._gone.set()

    def wait(self) -> None:
        if self.size:
            self._gone.wait()


@dataclass(frozen=True, slots=True)
class Room:
    count: int = 0
    priority: int | None = None
    """Set when the room is made by displacing other jobs: only this priority may take it."""


class Holdings:
    """Safe to use from any thread."""

    def __init__(self, parallel: int) -> None:
        self.parallel = parallel
        # Claiming a little ahead hides the trip to SQL, and lets jobs be claimed in groups.
        ahead = parallel // 2 + 1
        self.capacity = parallel + ahead
        self._least_share = (ahead + 1) // 2
        self._changed = threading.Condition()
        self._claims: dict[AttemptKey, Claim] = {}
        self._staying: dict[AttemptKey, int] = {}
        """The priority of each job that has not been told to leave, oldest first."""
        self._waiting_priority: int | None = None
        self.without_slot: frozenset[AttemptKey] = frozenset()
        """As the executor last reported."""
        self.closed = False

    def __len__(self) -> int:
        return len(self._claims)

    def keys(self) -> set[AttemptKey]:
        with self._changed:
            return set(self._claims)

    def room(self) -> Room:
        with self._changed:
            free, top = self.capacity - len(self._claims), self._waiting_priority
            if self.closed:
                return Room()
            if free >= self._least_share:
                return Room(free)
            outranked = 0 if top is None else sum(rank < top for rank in self._staying.values())
            return Room(min(outranked, self.parallel), top)

    def wait_for_room(self, timeout: float | None = None) -> bool:
        """False on a timeout, and once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self.room().count or self.closed, timeout)
            return self.room().count > 0

    def wait_until_empty(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._claims, timeout)

    def note_waiting(self, priority: int | None) -> None:
        """The highest priority that waits in SQL."""
        with self._changed:
            if priority != self._waiting_priority:
                self._waiting_priority = priority
                self._changed.notify_all()

    def add(self, assignments: list[Assignment]) -> Claim:
        """Takes none once closed: those go back when the worker gives up its lease."""
        with self._changed:
            if self.closed:
                return Claim(0)
            claim = Claim(len(assignments))
            self._waiting_priority = None
            for job in assignments:
                self._claims[job.key], self._staying[job.key] = claim, job.priority
        return claim

    def dismiss(self, keys: Iterable[AttemptKey]) -> list[AttemptKey]:
        """Mark jobs as leaving. Returns those that were not yet."""
        with self._changed:
            return [key for key in keys if self._staying.pop(key, None) is not None]

    def dismiss_all_but(self, count: int) -> list[AttemptKey]:
        """The lowest in priority go; of those, the ones with no slot, and then the newest."""
        with self._changed:
            return self.dismiss(
                sorted(
                    self._staying, key=lambda key: (-self._staying[key], key in self.without_slot)
                )[count:]
            )

    def let_go(self, keys: Iterable[AttemptKey]) -> None:
        with self._changed:
            for key in keys:
                self._staying.pop(key, None)
                if claim := self._claims.pop(key, None):
                    claim.count_down()
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
