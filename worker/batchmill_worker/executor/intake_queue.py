"""The jobs that the executor has received and not yet given to the engine."""

from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue

from batchmill.attempt import Assignment, AttemptKey


class IntakeQueue:
    """One thread adds jobs, one prepares them, and one removes them."""

    def __init__(self) -> None:
        self._claims: SimpleQueue[list[Assignment]] = SimpleQueue()
        self._wanted: set[AttemptKey] = set()
        self.preparing: AttemptKey | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._wanted or self.preparing)

    def add(self, assignments: list[Assignment]) -> None:
        self._wanted.update([job.key for job in assignments])
        self._claims.put(assignments)

    def next_claim(self, wait_for_turn: Callable[[], object]) -> Iterator[Assignment]:
        """Its jobs, to be prepared one by one. Those removed in the meantime are left out."""
        for job in self._claims.get():
            wait_for_turn()
            if job.key in self._wanted:
                self.preparing = job.key
                yield job
                self.preparing = None

    def remove(self, keys: Iterable[AttemptKey]) -> list[AttemptKey]:
        """Returns those that were here. A job can be removed even while it is being prepared."""
        found = [key for key in keys if key in self._wanted]
        self._wanted.difference_update(found)
        return found
