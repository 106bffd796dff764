"""One step: schedule, decode, sample."""

from collections.abc import Collection, Iterable

from batchmill.attempt import AttemptKey, Checkpoint, Outcome
from batchmill_worker.executor.backend import Backend, Chunk, Logits
from batchmill_worker.executor.cache import Cache
from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.job import Job
from batchmill_worker.executor.policy import StepPolicy
from batchmill_worker.executor.protocol import Sizes
from batchmill_worker.executor.scheduler import Scheduler
from batchmill_worker.executor.sequence import Sequence


class Engine:
    def __init__(self, backend: Backend, sizes: Sizes, *, prefix_reuse: bool = True) -> None:
        self._backend = backend
        cache = Cache(backend, sizes.kv_cache, reuse=prefix_reuse)
        policy = StepPolicy(backend.batch_size, backend.max_outputs)
        self.scheduler = Scheduler(cache, policy, sizes.parallel)
        self.jobs: dict[AttemptKey, Job] = {}
        self.generated_tokens = 0

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.jobs[job.key] = job
            self.scheduler.add(job)

    def step(self) -> list[Outcome]:
        """Returns the jobs that ended. There must be jobs."""
        while True:
            step = self.scheduler.schedule()
            chunks = [_chunk(sequence, count) for sequence, count in step]
            if (logits := self._backend.decode(chunks)) is not None:
                break
            self.scheduler.relieve()
        self.scheduler.computed(step)
        outcomes, row = [], 0
        for (sequence, _), chunk in zip(step, chunks, strict=True):
            rows, row = logits[row : row + chunk.outputs], row + chunk.outputs
            if chunk.outputs and (outcome := self._advance(sequence, rows)):
                outcomes.append(outcome)
        return outcomes

    def checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for job in self.jobs.values() for checkpoint in job.checkpoints()]

    def without_slot(self) -> list[AttemptKey]:
        return list(self.jobs.keys() - {sequence.job.key for sequence in self.scheduler.running})

    def withdraw(self, keys: Collection[AttemptKey]) -> tuple[list[Checkpoint], list[AttemptKey]]:
        """Let go of these jobs. Returns their last checkpoints, and which of them were here."""
        leaving = [job for key, job in self.jobs.items() if key in keys]
        self.scheduler.drop(set(leaving))
        for job in leaving:
            self._forget(job)
        return [new for job in leaving for new in job.checkpoints()], [job.key for job in leaving]

    def _advance(self, sequence: Sequence, rows: Logits) -> Outcome | None:
        job, generation = sequence.job, sequence.generation
        if job.key not in self.jobs:
            return None  # another of its choices failed in this step
        try:
            if job.scores and job.is_scoring:
                job.scores.note(sequence.computed - len(rows), rows)
            if sequence.pending:
                return None
            if generation:
                before = len(generation.tokens)
                generation.advance(rows[-1])
                self.generated_tokens += len(generation.tokens) - before
        except JobError as error:
            self.scheduler.drop({job}, failed=True)
            return self._forget(job).outcome(error.failure)
        if generation and not generation.stop_cause:
            sequence.catch_up()
            return None
        self.scheduler.finish(sequence)
        return self._forget(job).outcome() if job.is_done else None

    def _forget(self, job: Job) -> Job:
        del self.jobs[job.key]
        if not self.jobs:
            self.scheduler.cache.check()
        return job


def _chunk(sequence: Sequence, count: int) -> Chunk:
    start = sequence.computed
    outputs = count if sequence.job.is_scoring else int(count == sequence.pending)
    return Chunk(sequence.slot, start, sequence.tokens[start : start + count], outputs)
