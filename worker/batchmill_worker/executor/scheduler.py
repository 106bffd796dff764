"""Which sequences run in the next step."""

from bisect import insort
from collections.abc import Iterable
from itertools import count

from batchmill_worker.executor.cache import Cache
from batchmill_worker.executor.policy import Step, StepPolicy
from batchmill_worker.executor.sequence import Sequence

# Cells left free for each running sequence when another is admitted, so that it is not set aside
# again at once. A job's budget plays no part: KV space is taken as it is needed.
_HEADROOM = 32


def _rank(sequence: Sequence) -> tuple[int, int]:
    return -sequence.priority, sequence.arrival


class Scheduler:
    """The first in rank is never set aside, and alone it always fits: so every sequence ends."""

    def __init__(self, cache: Cache, policy: StepPolicy) -> None:
        self.cache = cache
        self._policy = policy
        self.waiting: list[Sequence] = []  # by rank
        self.running: list[Sequence] = []  # by admission
        self._arrivals = count()
        self._crowded = False

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def sequences(self) -> list[Sequence]:
        return self.running + self.waiting

    def add(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            sequence.arrival = next(self._arrivals)
            insort(self.waiting, sequence, key=_rank)

    def schedule(self) -> Step:
        self._admit()
        while True:
            step = self._policy.shape(self.running)
            if self.cache.make_room(sum(count for _, count in step)):
                return step
            self._free_cells()

    def computed(self, step: Step) -> None:
        for sequence, tokens in step:
            sequence.computed += tokens
            self.cache.grow(sequence.slot, tokens)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._crowded = False
            # The cells of a job that failed may hold NaN, and must not reach another.
            self.cache.release(sequence.slot, keep=0 if sequence.error else sequence.prompt_length)
        else:
            self.waiting.remove(sequence)
        if not self.has_work:
            self.cache.check()

    def relieve(self) -> None:
        """The backend found no room where the count of cells said there was some."""
        if not self.cache.evict(self.cache.cells):
            self._free_cells()
            # The count would let it straight back in, so nothing is admitted until a job ends.
            self._crowded = True

    def _admit(self) -> None:
        """One prompt at a time, so that the next finds every earlier prefix already computed."""
        while self.waiting:
            if self.running and self.running[-1].pending > 1:
                obstacle = self.running[-1]
            elif self._place(self.waiting[0]):
                self.running.append(self.waiting.pop(0))
                continue
            else:
                obstacle = max(self.running, key=_rank)
            if obstacle.priority >= self.waiting[0].priority:
                return
            self._set_aside(obstacle)

    def _place(self, sequence: Sequence) -> bool:
        if not self.cache.has_idle_slot or (self._crowded and self.running):
            return False
        spare = _HEADROOM * (len(self.running) + 1) if self.running else 0
        if (place := self.cache.acquire(sequence.tokens, spare)) is None:
            return False
        sequence.slot, sequence.computed = place
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        return True

    def _free_cells(self) -> None:
        if len(self.running) == 1:
            raise RuntimeError("the KV cache has no room for a single sequence")
        self._set_aside(max(self.running, key=_rank))

    def _set_aside(self, sequence: Sequence) -> None:
        """Its cells stay until others need them, and what is left of them is found on resuming."""
        self.running.remove(sequence)
        self.cache.release(sequence.slot, keep=sequence.computed)
        insort(self.waiting, sequence, key=_rank)
