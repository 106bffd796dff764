"""The shape of each step."""

from batchmill_worker.executor.sequence import Sequence

# Prompts go first, since a fuller batch decodes more cheaply, but this many at a stretch.
_PREFILL_STRETCH = 4096

Step = list[tuple[Sequence, int]]
"""Sequences, each with the number of its tokens to compute."""


class StepPolicy:
    """A step is one chunk of one prompt, or one token of every sequence that is generating.

    In a unified cache, llama.cpp keeps attention within each sequence's own cells only when a step
    has equally many tokens of each. Any other mix attends over all their cells together.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._prefilled = 0

    def shape(self, running: list[Sequence]) -> Step:
        """Only the last of `running` may still be in its prompt."""
        last = running[-1]
        if last.pending > 1 and (self._prefilled < _PREFILL_STRETCH or len(running) == 1):
            count = min(last.pending, self._batch_size)
            self._prefilled += count
            return [(last, count)]
        self._prefilled = 0
        return [(sequence, 1) for sequence in running if sequence.pending == 1]
