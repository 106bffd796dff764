"""Let each stage of a pipeline run for a while, so that its code stays in the CPU's caches."""

from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

# A bound in time is one on memory too, however large the items are.
_SECONDS = 0.02


def in_bursts(items: Iterable[T]) -> Iterator[T]:
    """The same items, made ahead of their use. An error still comes after those before it."""
    burst: list[T] = []
    end = monotonic() + _SECONDS
    try:
        for item in items:
            burst.append(item)
            if monotonic() > end:
                yield from burst
                burst, end = [], monotonic() + _SECONDS
    except Exception:
        yield from burst
        raise
    yield from burst
