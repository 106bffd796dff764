"""A KV cache with llama.cpp's rules and no model, for the scheduler's tests."""

from array import array
from zlib import crc32

import numpy as np

from batchmill import Request
from batchmill_worker.executor.sampling import Sampler
from batchmill_worker.executor.sequence import Limits, Sequence

VOCABULARY = 16
PIECES = [f"{token:x}".encode() for token in range(VOCABULARY)]
END = 0


def next_token(tokens):
    """Depends on every token so far, so one wrong cell changes the reply."""
    return crc32(bytes(list(tokens))) % VOCABULARY


class Cell:
    def __init__(self, token):
        self.token = token


class ScriptedBackend:
    def __init__(self, slots, cells, batch_size=8, *, shares=True):
        self.batch_size, self.cells, self.shares = batch_size, cells, shares
        self.slots = [[] for _ in range(slots)]
        self.steps = []

    @property
    def used(self):
        return len({cell for slot in self.slots for cell in slot})

    @property
    def computed(self):
        return sum(map(sum, self.steps))

    def decode(self, chunks):
        sizes = [len(chunk.tokens) for chunk in chunks]
        assert 0 < sum(sizes) <= self.batch_size
        if self.used + sum(sizes) > self.cells:
            return None
        self.steps.append(sizes)
        chosen = []
        for chunk in chunks:
            slot = self.slots[chunk.slot]
            assert chunk.start == len(slot)
            slot += map(Cell, chunk.tokens)
            if chunk.wants_logits:
                chosen.append(next_token(cell.token for cell in slot))
        return np.eye(VOCABULARY, dtype=np.float32)[chosen]

    def has_prefix(self, slot):
        return self.shares and bool(self.slots[slot])

    def share(self, source, target, length):
        assert self.shares
        assert not self.slots[target]
        assert length <= len(self.slots[source])
        self.slots[target] = self.slots[source][:length]

    def truncate(self, slot, length):
        assert self.shares or length == 0
        del self.slots[slot][length:]


def sequence(job_id, prompt, *, context, max_tokens=None, ends=False):
    sampler = Sampler(Request(prompt="-", temperature=0), seed=0)
    limits = Limits(context, max_tokens, end_tokens=[END] if ends else [])
    return Sequence(str(job_id), 1, array("i", prompt), sampler, limits, PIECES)


def expected_reply(prompt, *, context, max_tokens=None, ends=False):
    reply = []
    while len(reply) != max_tokens and len(prompt) + len(reply) < context:
        reply.append(next_token([*prompt, *reply]))
        if ends and reply[-1] == END:
            break
    return reply
