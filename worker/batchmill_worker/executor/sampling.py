"""Choose a job's next token from its logits."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import blake2b
from struct import pack
from typing import Self

import numpy as np

from batchmill.request import Request
from batchmill_worker.executor.backend import Logits, Tokens
from batchmill_worker.executor.errors import JobError

# Below this, dividing by the temperature overflows, and the outcome is the top token anyway.
_GREEDY_BELOW = 1e-5
_BLOCK = 256


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so a resumed job continues its stream."""
    digest = blake2b(pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def check_finite(top: float, where: str = "") -> float:
    """`top` is the largest logit, and NaN if any logit is."""
    if top == -math.inf:
        raise JobError("invalid_logits", f"the request leaves no token to choose{where}")
    if not math.isfinite(top):
        raise JobError("invalid_logits", f"the model gave {top} logits{where}")
    return top


@dataclass(frozen=True, slots=True)
class Sampler:
    """Applies temperature, top-k, top-p and min-p, in that order."""

    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    biased: Tokens
    biases: Logits

    @classmethod
    def of(cls, request: Request, banned: Collection[int] = (), seed: int = 0) -> Self:
        bias = (request.logit_bias or {}) | dict.fromkeys(banned, -math.inf)
        return cls(
            seed=seed,
            temperature=1.0 if request.temperature is None else request.temperature,
            top_k=max(request.top_k or 0, 0),
            top_p=1.0 if request.top_p is None else request.top_p,
            min_p=request.min_p or 0.0,
            biased=np.fromiter(bias, np.intp),
            biases=np.fromiter(bias.values(), np.float32),
        )

    def bias(self, logits: Logits) -> None:
        if self.biased.size:
            logits[self.biased] += self.biases

    def sample(self, logits: Logits, position: int) -> int:
        """Overwrites `logits`. `position` counts the tokens generated before this one."""
        best = int(logits.argmax())
        top = check_finite(float(logits[best]), f" at token {position + 1}")
        if self.temperature < _GREEDY_BELOW or self.top_k == 1 or self.top_p == 0:
            return best
        tokens = None
        if 0 < self.top_k < logits.size:
            tokens = top_tokens(logits, self.top_k)
            logits = logits[tokens]
        logits -= top
        logits *= 1 / self.temperature
        weights = np.exp(logits, out=logits)  # the top token's is 1
        if self.top_p < 1 or self.min_p > 0:
            kept = self._survivors(weights)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        index = _draw(weights, uniform(self.seed, position))
        return index if tokens is None else int(tokens[index])

    def _survivors(self, weights: Logits) -> Tokens:
        if self.top_p == 1:
            return np.flatnonzero(weights >= self.min_p)
        total = float(weights.sum())
        # Tokens under this bound weigh less than 1 - top_p together, and need no sorting.
        bound = max((1 - self.top_p) * total / weights.size, self.min_p)
        kept = np.flatnonzero(weights >= min(bound, 1))
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        count = np.cumsum(weights[kept], dtype=np.float64).searchsorted(self.top_p * total) + 1
        return kept[:count]


def top_tokens(logits: Logits, count: int) -> Tokens:
    """The `count` largest, in token order. Of equals, the first are taken."""
    bound = np.partition(logits, -count)[-count]
    tokens = np.flatnonzero(logits >= bound)
    return np.sort(tokens[np.argsort(-logits[tokens], kind="stable")[:count]])


def _draw(weights: Logits, fraction: float) -> int:
    """Invert the distribution: a block first, since a running sum over a vocabulary is slow."""
    start = 0
    if weights.size > _BLOCK:
        block, fraction = _locate(
            np.add.reduceat(weights, range(0, weights.size, _BLOCK)), fraction
        )
        start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], fraction)[0]


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """The entry in which `fraction` of the total falls, and how far into that entry."""
    ends = np.cumsum(weights, dtype=np.float64)
    target = min(fraction * ends[-1], math.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(target, side="right"))
    return index, float((target - (ends[index - 1] if index else 0)) / weights[index])
