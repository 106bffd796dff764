"""The probability of each label, from one row of logits wherever their tokens part ways."""

from itertools import pairwise

import numpy as np

from batchmill_worker.executor.backend import Logits
from batchmill_worker.executor.sampling.sampler import check_finite

Path = tuple[int, ...]
_END = -1


class LabelTrie:
    def __init__(self, labels: dict[str, list[int]], end_tokens: list[int]) -> None:
        """Any of the `end_tokens` ends the turn, and the first is the usual one."""
        self._labels = labels
        self._end_tokens = end_tokens
        self._branches: dict[Path, list[int]] = {}
        self._chances: dict[Path, dict[int, float]] = {}
        # Only where a label differs from its neighbour in sorted order can there be a fork.
        ordered = sorted((*tokens, _END) for tokens in labels.values())
        for first, second in pairwise(ordered):
            if first != second:
                depth = next(n for n, token in enumerate(first) if token != second[n])
                self._branches.setdefault(first[:depth], [first[depth]]).append(second[depth])

    @property
    def forks(self) -> list[Path]:
        """The tokens that lead to each."""
        return sorted(self._branches)

    def record(self, fork: Path, logits: Logits) -> None:
        branches = self._branches[fork]
        own = logits[branches].astype(np.float64)
        if branches[0] == _END:
            own[0] = np.logaddexp.reduce(logits[self._end_tokens].astype(np.float64))
        weights = np.exp(own - check_finite(float(own.max())))
        self._chances[fork] = dict(zip(branches, (weights / weights.sum()).tolist(), strict=True))

    def probabilities(self) -> dict[str, float]:
        depths = sorted({len(fork) for fork in self._chances})
        found = dict.fromkeys(self._labels, 1.0)
        for label, tokens in self._labels.items():
            path = (*tokens, _END)
            for depth in depths:
                if chances := self._chances.get(path[:depth]):
                    found[label] *= chances[path[depth]]
        return found

    def reply(self, label: str) -> list[int]:
        return [*self._labels[label], *self._end_tokens[:1]]
