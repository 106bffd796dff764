"""Which tokens each slot of the KV cache holds, and which cells the slots share."""

from __future__ import annotations

from array import array

import numpy as np

from batchmill_worker.executor.backend import Backend

# An idle prefix gives way from its end, but by enough to last some steps.
_MIN_EVICTION = 64


class Cache:
    """Mirrors the backend's cache, so that the scheduler knows exactly how many cells are free.

    A busy slot belongs to a running sequence. An idle one keeps its tokens for the next job with
    the same prefix, until its cells or the slot itself are needed.
    """

    def __init__(self, backend: Backend, slots: int, cells: int, *, reuse: bool = True) -> None:
        self._backend = backend
        self._reuse = reuse
        self.cells = cells
        self.used = 0
        self._tokens = [array("i") for _ in range(slots)]
        self._lengths = [0] * slots
        # How many leading cells two different slots have in common.
        self._shared = np.zeros((slots, slots), np.int64)
        self._idle = list(range(slots))  # the empty first, then the least recently used

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle)

    def acquire(self, tokens: array[int], spare: int) -> tuple[int, int] | None:
        """An idle slot for `tokens`, and how many of them it already holds.

        `None` when they would not fit beside the busy slots with `spare` cells left over.
        """
        source, length = self._longest_prefix(tokens)
        if not self._would_fit(len(tokens) + spare, source, length):
            return None
        slot = self._idle.pop(0)
        self._truncate(slot, length if slot == source else 0)
        if length and slot != source:
            self._backend.share(source, slot, length)
            shared = np.minimum(self._shared[source], length)
            shared[[source, slot]] = length, 0
            self._shared[slot] = self._shared[:, slot] = shared
            self._lengths[slot] = length
        self._tokens[slot] = tokens
        return slot, length

    def grow(self, slot: int, count: int) -> None:
        """Note that the backend has computed the slot's next `count` tokens."""
        self._lengths[slot] += count
        self.used += count

    def release(self, slot: int, keep: int) -> None:
        """Make the slot idle, with at most `keep` tokens left in it."""
        reusable = self._reuse and self._backend.has_prefix(slot)
        self._truncate(slot, keep if reusable else 0)
        self._idle.insert(len(self._idle) if self._lengths[slot] else 0, slot)

    def make_room(self, count: int) -> bool:
        """Evict idle prefixes until `count` cells are free. False if that is not enough."""
        while (lacking := self.used + count - self.cells) > 0:
            if not self.evict(max(lacking, _MIN_EVICTION)):
                return False
        return True

    def evict(self, count: int) -> bool:
        """Cut up to `count` cells from the oldest idle prefix. False if there is none."""
        for slot in self._idle:
            if length := self._lengths[slot]:
                own = length - self._shared[slot].max()
                self._truncate(slot, length - count if own > count else 0)
                return True
        return False

    def check(self) -> None:
        """With no job running, every slot is idle and every used cell is accounted for."""
        assert sorted(self._idle) == list(range(len(self._lengths))), "a slot has leaked"
        assert self.used == self._cells_of(self._idle) <= self.cells, "cells have leaked"

    def _longest_prefix(self, tokens: array[int]) -> tuple[int, int]:
        """Never all of `tokens`: the last one must be computed, for its logits."""
        best_slot, best = -1, 0
        for slot, held in enumerate(self._tokens if self._reuse else ()):
            limit = min(self._lengths[slot], len(tokens) - 1)
            if limit > best and held[best] == tokens[best]:
                equal = np.frombuffer(held, np.int32, limit) == np.frombuffer(
                    tokens, np.int32, limit
                )
                length = limit if equal.all() else int(equal.argmin())
                if length > best and self._backend.has_prefix(slot):
                    best_slot, best = slot, length
        return best_slot, best

    def _would_fit(self, count: int, source: int, length: int) -> bool:
        if self.used + count - length <= self.cells:
            return True
        busy = sorted(set(range(len(self._lengths))).difference(self._idle))
        if length and source not in busy:
            length = min(length, int(self._shared[source, busy].max(initial=0)))
        return self._cells_of(busy) + count - length <= self.cells

    def _cells_of(self, slots: list[int]) -> int:
        """Sharing forms a tree, so each slot adds what it shares with none before it."""
        earlier = np.tril(self._shared[np.ix_(slots, slots)]).max(axis=1, initial=0)
        return sum(self._lengths[slot] for slot in slots) - int(earlier.sum())

    def _truncate(self, slot: int, length: int) -> None:
        if length >= self._lengths[slot]:
            return
        self._backend.truncate(slot, length)
        self.used -= self._lengths[slot] - max(length, int(self._shared[slot].max()))
        self._lengths[slot] = length
        self._shared[slot] = self._shared[:, slot] = np.minimum(self._shared[slot], length)
