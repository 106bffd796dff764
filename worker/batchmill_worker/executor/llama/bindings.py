"""A model's vocabulary, and the context that computes its steps, on llama.cpp."""

import ctypes
import threading
from array import array
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from batchmill_worker.executor.backend import Chunk, Logits
from batchmill_worker.executor.errors import SetupError
from batchmill_worker.executor.llama import library
from batchmill_worker.executor.llama.context_params import context_params, open_context
from batchmill_worker.executor.llama.devices import detect_gpus
from batchmill_worker.executor.llama.library import lib
from batchmill_worker.executor.llama.memory import memory_use
from batchmill_worker.executor.llama.weights import Placement, Weights
from batchmill_worker.protocol import MemoryUse, Sizes

_NO_ROOM = 1
# The fixed cost of a step, in tokens. The GPU's figure is a cautious guess.
_CPU_STEP_COST, _GPU_STEP_COST = 4, 16

_kernels: ctypes.CDLL | None = None


def use_kernels(path: Path | None) -> None:
    """For the whole process. The first library that is given stays loaded."""
    global _kernels
    library.start()
    if path and not _kernels:
        _kernels = ctypes.CDLL(str(path))
    if _kernels:
        _kernels.batchmill_use_kernels(ctypes.c_bool(path is not None))


@dataclass(frozen=True, slots=True)
class SpecialToken:
    """A token that the tokenizer matches as a whole, before it splits the rest."""

    id: int
    is_control: bool
    """False for the kind that llama.cpp also matches in plain text, and prints."""
    strips_left: bool
    strips_right: bool


class Vocabulary:
    """Safe to use from any thread."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self.size: int = lib.llama_vocab_n_tokens(handle)
        self.bos: int | None = _token_or_none(lib.llama_vocab_bos(handle))
        self.eos: int | None = _token_or_none(lib.llama_vocab_eos(handle))
        self.wants_bos: bool = self.bos is not None and lib.llama_vocab_get_add_bos(handle)
        self.end_tokens = frozenset(
            token for token in range(self.size) if lib.llama_vocab_is_eog(handle, token)
        )
        count = ctypes.c_int32()
        suppressed = lib.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
        self.suppressed: list[int] = suppressed[: count.value] if count.value else []
        """Tokens that the model's makers say it must never generate."""

    @cached_property
    def specials(self) -> dict[str, SpecialToken]:
        control = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
        found = {}
        for token in range(self.size):
            kind = lib.llama_vocab_get_attr(self._handle, token)
            if kind & (control | lib.LLAMA_TOKEN_ATTR_USER_DEFINED) and self.spelling(token):
                found[self.spelling(token)] = SpecialToken(
                    token,
                    is_control=bool(kind & control),
                    strips_left=bool(kind & lib.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(kind & lib.LLAMA_TOKEN_ATTR_RSTRIP),
                )
        return found

    def spelling(self, token: int | None) -> str:
        """The entry in the vocabulary. It is text for special tokens only."""
        if token is None:
            return ""
        return str(lib.llama_vocab_get_text(self._handle, token).decode(errors="replace"))

    def pieces(self) -> list[bytes]:
        """The bytes that each token adds to a text. Control tokens add none."""
        buffer = ctypes.create_string_buffer(64)
        pieces: list[bytes] = []
        while len(pieces) < self.size:
            size = lib.llama_token_to_piece(
                self._handle, len(pieces), buffer, len(buffer), 0, False
            )
            if size < 0:
                buffer = ctypes.create_string_buffer(-size)
            else:
                pieces.append(buffer.raw[:size])
        return pieces

    def tokenize(self, text: str, *, parse_special: bool) -> "array[int]":
        """Adds no BOS."""
        return self._tokenize(text.encode(), parse_special)

    def tokenize_continuation(self, data: bytes) -> list[int]:
        """As in the middle of a text, where SentencePiece puts no space in front."""
        tokens = self._tokenize(self._lead + data, False).tolist()
        return tokens[len(self._tokenize(self._lead, False)) :]

    @cached_property
    def _lead(self) -> bytes:
        """A prefix that absorbs SentencePiece's leading space, and merges with no text."""
        return b"\x02" if lib.llama_vocab_type(self._handle) != lib.LLAMA_VOCAB_TYPE_BPE else b""

    def _tokenize(self, data: bytes, parse_special: bool) -> "array[int]":
        capacity = len(data) + 8
        while True:
            buffer = (ctypes.c_int32 * (1 << capacity.bit_length()))()
            count = lib.llama_tokenize(
                self._handle, data, len(data), buffer, len(buffer), False, parse_special
            )
            if count >= 0:
                return array("i", ctypes.string_at(buffer, 4 * count))
            capacity = -count


def _token_or_none(token: int) -> int | None:
    return None if token == lib.LLAMA_TOKEN_NULL else token


class Model(Weights):
    """Loaded weights with their vocabulary. Without a placement, all layers go to any GPUs."""

    def __init__(
        self, path: Path, placement: Placement | None = None, *, vocabulary_only: bool = False
    ) -> None:
        placement = placement or Placement(tuple(detect_gpus()))
        super().__init__(path, placement, vocabulary_only=vocabulary_only)
        vocabulary = lib.llama_model_get_vocab(self.handle)
        if lib.llama_vocab_type(vocabulary) == lib.LLAMA_VOCAB_TYPE_NONE:
            self.close()
            raise SetupError("it has no vocabulary, so it is not a language model")
        self.vocabulary = Vocabulary(vocabulary)
        template = lib.llama_model_chat_template(self.handle, None)
        self.chat_template: str | None = template.decode(errors="replace") if template else None


class Context:
    """The `Backend` on llama.cpp: one unified KV cache, and one batch buffer."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        params = context_params(model, sizes)
        self._gpus = model.placement.gpus
        self.has_state = model.has_state
        self.slots: int = params.n_seq_max
        self.max_outputs: int = min(params.n_outputs_max, params.n_batch)
        self._handle = open_context(model, sizes, params)
        self.has_cell_lists = library.has_logged("Flash Attention over K/V rows enabled")
        """Whether attention keeps to each sequence's own cells. Only the log tells."""
        self._memory = lib.llama_get_memory(self._handle)
        if not self._memory:
            raise SetupError("it is an embedding model, and generates no text")
        self._batch = lib.llama_batch_ext_init(self._handle)
        self.step_cost = _GPU_STEP_COST if model.on_gpu else _CPU_STEP_COST
        self.gil_free = threading.Event()
        self._vocabulary_size = model.vocabulary.size
        self.batch_size: int = lib.llama_n_batch(self._handle)
        # A broken device or build must fail here, and not be blamed on one job after another.
        self.decode([Chunk(0, 0, [0], outputs=0)])
        lib.llama_synchronize(self._handle)
        self.truncate(0, 0)

    def decode(self, chunks: list[Chunk]) -> Logits | None:
        batch, position, rows = self._batch, ctypes.c_int32(), 0
        lib.llama_batch_ext_clear(batch)
        for chunk in chunks:
            for position.value, token in enumerate(chunk.tokens, chunk.start):
                index = lib.llama_batch_ext_add_token(batch, chunk.slot, token)
                lib.llama_batch_ext_set_pos(batch, index, position)
            for output in range(index + 1 - chunk.outputs, index + 1):
                lib.llama_batch_ext_set_output_logits(batch, output, True)
            rows += chunk.outputs
        library.clear_log()
        self.gil_free.set()
        code = lib.llama_process(self._handle, lib.LLAMA_PROCESS_TYPE_DECODE, batch)
        # This is where a GPU is waited for.
        logits = lib.llama_get_logits(self._handle) if rows and not code else None
        self.gil_free.clear()
        if code == _NO_ROOM:
            return None
        if code:
            raise RuntimeError(f"llama.cpp failed to decode ({code}): {library.cause()}")
        if logits is None:
            return np.empty((0, self._vocabulary_size), np.float32)
        return np.ctypeslib.as_array(logits, (rows, self._vocabulary_size))

    def has_prefix(self, slot: int) -> bool:
        # A recurrent state cannot be wound back, and a sliding window may have dropped cells.
        return not self.has_state and lib.llama_memory_seq_pos_min(self._memory, slot) == 0

    def share(self, source: int, target: int, length: int) -> None:
        # A state is shared whole, and some architectures abort when given a range.
        span = (-1, -1) if self.has_state else (0, length)
        lib.llama_memory_seq_cp(self._memory, source, target, *span)

    def truncate(self, slot: int, length: int) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence back to {length} tokens")

    def memory_use(self) -> list[MemoryUse]:
        return memory_use(self._handle, self._gpus)

    def close(self) -> None:
        lib.llama_batch_ext_free(self._batch)
        lib.llama_free(self._handle)
