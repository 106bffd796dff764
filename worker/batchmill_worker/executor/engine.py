"""One step: schedule, decode, sample."""

from collections.abc import Collection

from batchmill.request import AttemptKey
from batchmill.result import Checkpoint, Outcome
from batchmill_worker.executor.backend import Backend, Chunk
from batchmill_worker.executor.cache import Cache
from batchmill_worker.executor.policy import StepPolicy
from batchmill_worker.executor.protocol import Sizes
from batchmill_worker.executor.scheduler import Scheduler
from batchmill_worker.executor.sequence import Sequence


class Engine:
    def __init__(self, backend: Backend, sizes: Sizes, *, prefix_reuse: bool = True) -> None:
        self._backend = backend
        cache = Cache(backend, sizes.parallel, sizes.kv_cache, reuse=prefix_reuse)
        self.scheduler = Scheduler(cache, StepPolicy(backend.batch_size))
        self.generated_tokens = 0

    def step(self) -> list[Outcome]:
        """Returns the jobs that ended. There must be work."""
        while True:
            step = self.scheduler.schedule()
            logits = self._backend.decode([_chunk(sequence, count) for sequence, count in step])
            if logits is not None:
                break
            self.scheduler.relieve()
        self.scheduler.computed(step)
        self.generated_tokens += len(logits)
        outcomes = []
        for sequence, row in zip([s for s, _ in step if not s.pending], logits, strict=True):
            sequence.advance(row)
            if sequence.ended:
                self.scheduler.remove(sequence)
                outcomes.append(sequence.outcome())
        return outcomes

    def checkpoints(self) -> list[Checkpoint]:
        return [new for sequence in self.scheduler.sequences if (new := sequence.checkpoint())]

    def withdraw(self, keys: Collection[AttemptKey]) -> tuple[list[Checkpoint], list[AttemptKey]]:
        """Let go of these jobs. Returns their last checkpoints, and which of them were here."""
        leaving = [s for s in self.scheduler.sequences if (s.job_id, s.attempt) in keys]
        for sequence in leaving:
            self.scheduler.remove(sequence)
        checkpoints = [new for sequence in leaving if (new := sequence.checkpoint())]
        return checkpoints, [(sequence.job_id, sequence.attempt) for sequence in leaving]


def _chunk(sequence: Sequence, count: int) -> Chunk:
    start = sequence.computed
    tokens = sequence.tokens[start : start + count]
    return Chunk(sequence.slot, start, tokens, wants_logits=count == sequence.pending)
