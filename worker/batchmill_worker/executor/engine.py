"""One step: schedule, decode, sample."""

from collections.abc import Collection, Iterable

from batchmill.attempt import AttemptKey, Checkpoint, Outcome
from batchmill_worker.executor.backend import Backend, Chunk, Logits
from batchmill_worker.executor.errors import JobError
from batchmill_worker.executor.job import Job
from batchmill_worker.executor.sampling.sampler import Draw, Sampler
from batchmill_worker.executor.scheduling.prefix_cache import PrefixCache
from batchmill_worker.executor.scheduling.scheduler import Scheduler
from batchmill_worker.executor.scheduling.sequence import Sequence
from batchmill_worker.executor.scheduling.speculation import draft
from batchmill_worker.executor.scheduling.step_policy import Step, StepPolicy
from batchmill_worker.protocol import Sizes


class Engine:
    def __init__(
        self, backend: Backend, sizes: Sizes, *, prefix_reuse: bool = True, drafts: bool = True
    ) -> None:
        self._backend = backend
        self.lull = backend.gil_free
        # More sequences fill a step anyway, and a recurrent state cannot take a wrong guess back.
        self._most_to_draft = 2 * backend.step_cost if drafts and not backend.has_state else 0
        self._cache = PrefixCache(backend, sizes.kv_cache, reuse=prefix_reuse)
        policy = StepPolicy(backend, self._cache)
        self.scheduler = Scheduler(self._cache, policy, sizes.parallel)
        self._sampler = Sampler(sizes.threads)
        self.jobs: dict[AttemptKey, Job] = {}
        self.generated_tokens = 0
        self._ended: list[Outcome] = []

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.jobs[job.key] = job
            self.scheduler.add(job)

    def step(self) -> list[Outcome]:
        """Returns the jobs that ended. There must be jobs."""
        self._ended = []
        step = self.scheduler.schedule()
        if self._step_with_drafts(step):
            return self._ended
        while True:
            chunks = [_chunk(sequence, count) for sequence, count in step]
            if (logits := self._backend.decode(chunks)) is not None:
                break
            self.scheduler.shrink()
            step = self.scheduler.schedule()
        self.scheduler.computed(step)
        askers: list[Sequence | None] = []
        for (sequence, _), chunk in zip(step, chunks, strict=True):
            if sequence.job.needs_prompt_logprobs and sequence.slot >= 0:
                self._score(sequence, logits[len(askers) : len(askers) + chunk.outputs])
            if chunk.outputs:
                askers += [None] * (chunk.outputs - 1) + [None if sequence.pending else sequence]
        self._advance(askers, logits)
        for sequence in filter(None, askers):
            self._finish_if_ended(sequence)
        self._cache.defragment_if_due([s.slot for s, _ in step if s.slot >= 0])
        return self._ended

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

    def _step_with_drafts(self, step: Step) -> bool:
        """False if nothing was done."""
        if len(step) > self._most_to_draft:
            return False
        backend, sequences = self._backend, [sequence for sequence, _ in step]
        if any(
            sequence.pending > 1 or sequence.job.needs_prompt_logprobs for sequence in sequences
        ):
            return False
        cells = min(backend.max_outputs, self._cache.cells - self._cache.used)
        # llama.cpp aborts on a position past a model's table of them.
        left = min(s.generation.tokens_left if s.generation else 0 for s in sequences)
        room = min(cells, left * len(step)) - len(step)
        if not (guesses := draft([s.tokens for s in sequences], backend.step_cost, room)):
            return False
        size = len(guesses[0]) + 1
        chunks = [
            Chunk(sequence.slot, sequence.computed, [sequence.tokens[-1], *guess], size)
            for sequence, guess in zip(sequences, guesses, strict=True)
        ]
        if (logits := backend.decode(chunks)) is None:
            return False
        right: list[Sequence | None] = list(sequences)
        for index in range(size):
            self.scheduler.computed([(sequence, 1) for sequence in right if sequence])
            self._advance(right, logits[index::size])
            right = [
                s if s and self._goes_on_with(s, guess[index : index + 1]) else None
                for s, guess in zip(right, guesses, strict=True)
            ]
            if not any(right):
                break
        for sequence in sequences:
            if sequence.slot >= 0:
                backend.truncate(sequence.slot, sequence.computed)
                self._finish_if_ended(sequence)
        return True

    def _goes_on_with(self, sequence: Sequence, guess: list[int]) -> bool:
        is_running = sequence.slot >= 0 and not sequence.has_ended
        return is_running and sequence.tokens[sequence.computed :].tolist() == guess

    def _score(self, sequence: Sequence, rows: Logits) -> None:
        assert sequence.job.prompt_logprobs
        try:
            sequence.job.prompt_logprobs.record(sequence.computed - len(rows), rows)
        except JobError as error:
            self._fail(sequence.job, error)

    def _advance(self, askers: list[Sequence | None], logits: Logits) -> None:
        """Give each sequence the token that its row of `logits` yields."""
        draws: list[Draw | None] = [None] * len(askers)
        for row, sequence in enumerate(askers):
            if sequence and sequence.generation and sequence.slot >= 0:
                try:
                    draws[row] = sequence.generation.prepare(logits[row])
                except JobError as error:
                    self._fail(sequence.job, error)
        tokens = self._sampler.sample(logits, draws)
        for row, sequence in enumerate(askers):
            # Another of its job's choices may have failed.
            if sequence and (generation := sequence.generation) and sequence.slot >= 0:
                try:
                    self.generated_tokens += generation.advance(tokens[row], logits[row])
                    sequence.sync_tokens()
                except JobError as error:
                    self._fail(sequence.job, error)

    def _finish_if_ended(self, sequence: Sequence) -> None:
        job = sequence.job
        if sequence.has_ended and sequence.slot >= 0:
            self.scheduler.finish(sequence)
            if not self.scheduler.holds(job):
                self._ended.append(self._forget(job).outcome())

    def _fail(self, job: Job, error: JobError) -> None:
        # A NaN may have come from a relative in the same step: attention weighs it with zero.
        if error.failure.code == "invalid_logits" and not job.is_isolated:
            self.scheduler.restart_isolated(job)
        else:
            self.scheduler.drop({job}, failed=True)
            self._ended.append(self._forget(job).outcome(error.failure))

    def _forget(self, job: Job) -> Job:
        del self.jobs[job.key]
        if not self.jobs:
            self._cache.check()
        return job


def _chunk(sequence: Sequence, count: int) -> Chunk:
    start = sequence.computed
    outputs = count if sequence.job.needs_prompt_logprobs else int(count == sequence.pending)
    return Chunk(sequence.slot, start, sequence.tokens[start : start + count], outputs)
