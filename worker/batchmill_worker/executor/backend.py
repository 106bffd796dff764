"""What the scheduler needs of a model's context."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, in one step."""

    slot: int
    start: int
    tokens: Sequence[int]
    wants_logits: bool
    """Whether a token is to be sampled after the last of these."""


class Backend(Protocol):
    """A KV cache of cells, which numbered slots can share."""

    batch_size: int
    """The most tokens in one step."""

    def decode(self, chunks: list[Chunk]) -> Logits | None:
        """A row for each chunk that wants one, valid until the next call.

        `None` means that the cache has no room, and that nothing has changed.
        """

    def has_prefix(self, slot: int) -> bool:
        """Whether any prefix of this slot can be shared, or the slot cut back to one."""

    def share(self, source: int, target: int, length: int) -> None:
        """Give the empty `target` the first `length` cells of `source`, without copying."""

    def truncate(self, slot: int, length: int) -> None: ...
