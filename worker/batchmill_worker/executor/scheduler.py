"""Which sequences run in the next step."""

from collections import deque
from collections.abc import Iterable

from batchmill_worker.executor.cache import Cache
from batchmill_worker.executor.policy import Step, StepPolicy
from batchmill_worker.executor.sequence import Sequence

# Cells left free for each running sequence when another is admitted, so that it is not set aside
# again at once. A job's budget plays no part: KV space is taken as it is needed.
_HEADROOM = 32


class Scheduler:
    """The oldest running sequence is never set aside, and alone it always fits: so all end."""

    def __init__(self, cache: Cache, policy: StepPolicy) -> None:
        self.cache = cache
        self._policy = policy
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._crowded = False

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.waiting.extend(sequences)

    def schedule(self) -> Step:
        self._admit()
        while True:
            step = self._policy.shape(self.running)
            if self.cache.make_room(sum(count for _, count in step)):
                return step
            self._set_aside_youngest()

    def computed(self, step: Step) -> None:
        for sequence, count in step:
            sequence.computed += count
            self.cache.grow(sequence.slot, count)

    def finish(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._crowded = False
        # The cells of a job that failed may hold NaN, and must not reach another.
        self.cache.release(sequence.slot, keep=0 if sequence.error else sequence.prompt_length)
        if not self.has_work:
            self.cache.check()

    def relieve(self) -> None:
        """The backend found no room where the count of cells said there was some."""
        if not self.cache.evict(self.cache.cells):
            self._set_aside_youngest()
            # The count would let it straight back in, so nothing is admitted until a job ends.
            self._crowded = True

    def _admit(self) -> None:
        """One prompt at a time, so that the next finds every earlier prefix already computed."""
        while self.waiting and self.cache.has_idle_slot and not self._crowded:
            if self.running and self.running[-1].pending > 1:
                return
            sequence = self.waiting[0]
            spare = _HEADROOM * (len(self.running) + 1) if self.running else 0
            if (place := self.cache.acquire(sequence.tokens, spare)) is None:
                return
            sequence.slot, sequence.computed = place
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            self.running.append(self.waiting.popleft())

    def _set_aside_youngest(self) -> None:
        """Its cells stay until others need them, and what is left of them is found on resuming."""
        if len(self.running) == 1:
            raise RuntimeError("the KV cache has no room for a single sequence")
        sequence = self.running.pop()
        self.cache.release(sequence.slot, keep=sequence.computed)
        self.waiting.appendleft(sequence)
