"""The shape of each step."""

from batchmill_worker.executor.sequence import Sequence

# Longer runs go first, but for this many tokens at a stretch; then every sequence gets its turn.
_STRETCH = 4096
# A step is as cheap for each token as it gets once it is this full.
_FULL = 0.75

Step = list[tuple[Sequence, int]]
"""Sequences, each with the number of its tokens to compute."""


class StepPolicy:
    """A step has equally many tokens of each of its sequences, and as many in all as that allows.

    In a unified cache, llama.cpp keeps attention within each sequence's own cells only in such a
    step. Any other mix attends over all their cells together.
    """

    def __init__(self, batch_size: int, max_outputs: int) -> None:
        self._batch_size = batch_size
        self._max_outputs = max_outputs
        self._since_all = 0

    def shape(self, running: list[Sequence]) -> Step:
        # llama.cpp batches recurrent states only where their slots ascend.
        return sorted(self._choose(running), key=lambda entry: entry[0].slot)

    def _choose(self, running: list[Sequence]) -> Step:
        behind = [sequence for sequence in running if sequence.ready > 1]
        if behind and (self._since_all < _STRETCH or len(running) == 1):
            step = self._fullest(behind, running)
            if step:
                self._since_all += len(step) * step[0][1]
                return step
        self._since_all = 0
        return [(sequence, 1) for sequence in running]

    def _fullest(self, behind: list[Sequence], running: list[Sequence]) -> Step:
        """Empty where one token of every sequence is more."""
        to_beat = len(running)
        top = max(sequence.job.priority for sequence in behind)
        if any(sequence.job.priority < top for sequence in running):
            behind, to_beat = [s for s in behind if s.job.priority == top], 0
        # Each token of a prompt that is being scored is an output.
        size = self._max_outputs if any(s.job.is_scoring for s in behind) else self._batch_size
        lengths = sorted((min(sequence.ready, size) for sequence in behind), reverse=True)
        total, length = max(
            (min(length * min(count, size // length), size * _FULL), length)
            for count, length in enumerate(lengths, 1)
        )
        if total < min(to_beat, size * _FULL):
            return []
        return [(s, length) for s in behind if s.ready >= length][: size // length]
