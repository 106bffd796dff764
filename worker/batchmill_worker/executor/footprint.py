"""What a model's tokens and sequences take in llama.cpp's memory."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Footprint:
    cell_bytes: int
    """What one token takes in the KV cache. At least 1, so that it can be divided by."""
    slot_bytes: int
    """What one sequence takes however short it is: its recurrent state."""


def footprint(one_token: int, two_tokens: int) -> Footprint:
    """From the bytes of a sequence's saved state, at a length of one token and of two.

    Metadata cannot give these figures: which layers attend is often an array, which llama.cpp does
    not hand out, and each recurrent architecture shapes its state differently. A longer trial
    would come out low, since a saved state omits the cells that have left a sliding window.
    The state's own headers make both figures slightly high.
    """
    cell_bytes = two_tokens - one_token
    return Footprint(max(cell_bytes, 1), max(one_token - cell_bytes, 0))
