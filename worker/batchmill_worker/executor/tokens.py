"""Compare arrays of token ids."""

from __future__ import annotations

from array import array

import numpy as np


def common_prefix_length(first: array[int], second: array[int], limit: int) -> int:
    """How many leading tokens they share, up to `limit`. Both must have at least `limit` tokens."""
    equal = np.frombuffer(first, np.int32, limit) == np.frombuffer(second, np.int32, limit)
    return limit if equal.all() else int(equal.argmin())
