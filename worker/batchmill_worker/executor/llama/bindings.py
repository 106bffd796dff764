"""The llama.cpp binding. No other module uses ctypes or imports `llama_cpp`."""

import ctypes
import math
import threading
from array import array
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp._ggml import libggml

from batchmill_worker.executor.backend import Chunk, Logits
from batchmill_worker.executor.errors import SetupError
from batchmill_worker.executor.llama.sizing import MAX_SLOTS, Footprint, slots_for
from batchmill_worker.protocol import KvType, Sizes

# The binding's own annotations do not describe its opaque pointers.
lib: Any = llama_cpp

_CELL_PADDING = 256
_LOG_ERROR = 4
_GPU_DEVICE_TYPES = (1, 2)  # discrete, integrated
_NO_ROOM = 1
# Prompt logprobs take a row of logits for each token.
_MIN_OUTPUTS = 128
_STATE_HEADER_BYTES = 64
# The ggml type, and the bytes of one number.
_KV_TYPES = {
    "f16": (lib.GGML_TYPE_F16, 2),
    "q8_0": (lib.GGML_TYPE_Q8_0, 34 / 32),
    "q4_0": (lib.GGML_TYPE_Q4_0, 18 / 32),
}
# The fixed cost of a step, in tokens. The GPU's figure is a cautious guess.
_CPU_STEP_COST, _GPU_STEP_COST = 4, 16

_errors: deque[str] = deque(maxlen=8)


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _user_data: object) -> None:
    if level == _LOG_ERROR:
        _errors.append(" ".join(text.decode(errors="replace").split()))


def _cause() -> str:
    """The first error since `_errors` was cleared, without the name of the C function."""
    return _errors[0].split(": ", 1)[-1] if _errors else "llama.cpp gave no reason"


@cache
def _start() -> None:
    lib.llama_log_set(_keep_errors, None)
    lib.llama_backend_init()


_kernels: ctypes.CDLL | None = None


def use_kernels(library: Path | None) -> None:
    """For the whole process. The first library that is given stays loaded."""
    global _kernels
    _start()
    if library and not _kernels:
        _kernels = ctypes.CDLL(library)
    if _kernels:
        _kernels.batchmill_use_kernels(ctypes.c_bool(library is not None))


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    handle: int

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        device = ctypes.c_void_p(self.handle)
        libggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
        return free.value


@cache
def detect_gpus() -> list[Gpu]:
    """The GPUs that this build of llama.cpp will put layers on."""
    _start()
    libggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    libggml.ggml_backend_dev_description.restype = ctypes.c_char_p
    found: dict[int, list[Gpu]] = {}
    for index in range(libggml.ggml_backend_dev_count()):
        handle = libggml.ggml_backend_dev_get(ctypes.c_size_t(index))
        name = libggml.ggml_backend_dev_description(ctypes.c_void_p(handle)).decode()
        kind = libggml.ggml_backend_dev_type(ctypes.c_void_p(handle))
        found.setdefault(kind, []).append(Gpu(name, handle))
    return next((found[kind] for kind in _GPU_DEVICE_TYPES if kind in found), [])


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


class Model:
    """Loaded weights, with every layer on the GPUs if there are any."""

    def __init__(self, path: Path, *, vocabulary_only: bool = False) -> None:
        _start()
        _errors.clear()
        params = lib.llama_model_default_params()
        params.n_gpu_layers = -1
        params.vocab_only = vocabulary_only
        self.handle = lib.llama_model_load_from_file(bytes(path), params)
        if not self.handle:
            raise SetupError(f"llama.cpp cannot load it: {_cause()}")
        vocabulary = lib.llama_model_get_vocab(self.handle)
        if lib.llama_vocab_type(vocabulary) == lib.LLAMA_VOCAB_TYPE_NONE:
            self.close()
            raise SetupError("it has no vocabulary, so it is not a language model")
        self.vocabulary = Vocabulary(vocabulary)
        self.on_gpu = bool(detect_gpus())
        template = lib.llama_model_chat_template(self.handle, None)
        self.chat_template: str | None = template.decode(errors="replace") if template else None
        self.trained_context: int = lib.llama_model_n_ctx_train(self.handle)
        self.has_state = bool(
            lib.llama_model_is_recurrent(self.handle) or lib.llama_model_is_hybrid(self.handle)
        )

    def footprint(self, kv_type: KvType = "f16") -> Footprint:
        if self.has_state:
            return self._measured_footprint(kv_type)
        heads = lib.llama_model_n_head(self.handle)
        width = lib.llama_model_n_embd(self.handle)
        attention = f"{self._metadata('general.architecture')}.attention"
        kv_heads = lib.llama_model_n_head_kv(self.handle) or heads or 1
        key, value = (
            int(self._metadata(f"{attention}.{part}_length") or width // (heads or 1))
            for part in ("key", "value")
        )
        layers = lib.llama_model_n_layer(self.handle)
        return Footprint(math.ceil(layers * kv_heads * (key + value) * _KV_TYPES[kv_type][1]))

    def _measured_footprint(self, kv_type: KvType) -> Footprint:
        """Each architecture shapes its state in its own way, so measure it on two tokens."""
        least = Sizes(parallel=1, context=2, kv_cache=2, threads=1, kv_type=kv_type)
        with closing(Context(self, least)) as trial:
            sizes = []
            for position in range(2):
                trial.decode([Chunk(0, position, [0], outputs=0)])
                sizes.append(trial.state_bytes(0))
        return Footprint(cell_bytes=max(sizes[1] - sizes[0], 1), slot_bytes=sizes[0])

    def close(self) -> None:
        lib.llama_model_free(self.handle)

    def _metadata(self, key: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        lib.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")


class Context:
    """The `Backend` on llama.cpp: one unified KV cache, and one batch buffer."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        if lib.llama_model_has_encoder(model.handle) or lib.llama_model_is_diffusion(model.handle):
            raise SetupError("it is not a decoder-only language model")
        params = lib.llama_context_default_params()
        params.n_ctx = -(-sizes.kv_cache // _CELL_PADDING) * _CELL_PADDING
        params.n_batch = params.n_ubatch = min(sizes.batch_size, params.n_ctx)
        params.type_k = params.type_v = _KV_TYPES[sizes.kv_type][0]
        self.has_state = model.has_state
        self.slots = slots_for(sizes.parallel, self.has_state)
        self.max_outputs: int = min(max(self.slots, _MIN_OUTPUTS), params.n_batch)
        # On a GPU, `defragment` would copy each cell separately. It also needs a spare slot.
        self._defragments = not model.on_gpu and self.slots < min(MAX_SLOTS, params.n_batch)
        self._defragments &= not (self.has_state or lib.llama_model_n_swa(model.handle))
        params.n_seq_max = self.slots + self._defragments
        params.n_outputs_max = max(self.max_outputs, params.n_seq_max)
        params.n_threads = params.n_threads_batch = sizes.threads
        params.kv_unified = True
        # On wherever the device has it. Forcing it would move attention to the CPU elsewhere.
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_AUTO
        _errors.clear()
        self._handle = lib.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise SetupError(
                f"llama.cpp cannot make a KV cache of {sizes.kv_cache:,} tokens ({_cause()}); "
                "lower --kv-cache, --parallel or --batch-size"
                + ", or leave out --kv-type"
                * (sizes.kv_type != "f16")
            )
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
        if self._defragments:
            # Only in a plain cache is a cell the keys and values of one token, and nothing else.
            plain = model.footprint(sizes.kv_type).cell_bytes
            headers = _STATE_HEADER_BYTES * (1 + lib.llama_model_n_layer(model.handle))
            self._defragments = 0 <= self.state_bytes(0) - plain <= headers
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
        _errors.clear()
        self.gil_free.set()
        code = lib.llama_process(self._handle, lib.LLAMA_PROCESS_TYPE_DECODE, batch)
        # This is where a GPU is waited for.
        logits = lib.llama_get_logits(self._handle) if rows and not code else None
        self.gil_free.clear()
        if code == _NO_ROOM:
            return None
        if code:
            raise RuntimeError(f"llama.cpp failed to decode ({code}): {_cause()}")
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

    def defragment(self, spans: list[tuple[int, int]]) -> None:
        """Cells that are saved and loaded again take the first free places, one after another."""
        if not self._defragments:
            return
        saved, spare = [], self.slots
        for slot, start in spans:
            lib.llama_memory_seq_cp(self._memory, slot, spare, start, -1)
            state = (ctypes.c_uint8 * self.state_bytes(spare))()
            lib.llama_state_seq_get_data(self._handle, state, len(state), spare)
            self.truncate(spare, 0)
            self.truncate(slot, start)
            saved.append((slot, state))
        for slot, state in saved:
            if not lib.llama_state_seq_set_data(self._handle, state, len(state), spare):
                raise RuntimeError(f"llama.cpp cannot load cells again: {_cause()}")
            lib.llama_memory_seq_cp(self._memory, spare, slot, -1, -1)
            self.truncate(spare, 0)

    def truncate(self, slot: int, length: int) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence back to {length} tokens")

    def state_bytes(self, slot: int) -> int:
        return int(lib.llama_state_seq_get_size(self._handle, slot))

    def close(self) -> None:
        lib.llama_batch_ext_free(self._batch)
        lib.llama_free(self._handle)
