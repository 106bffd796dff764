"""Real llama.cpp models of a few hundred kilobytes, with made-up weights."""

from dataclasses import dataclass
from itertools import pairwise

import gguf
import numpy as np
from gguf import TokenType

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
    "{% elif reasoning_effort == 'high' %}<think>\n{% endif %}{% endif %}"
)
# Reasoning and answer are two messages of one reply, as in gpt-oss.
CHANNELS = (
    "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CONTROL = ("<s>", "<|im_end|>", "<|im_start|>", "<|endoftext|>")
BOS, EOS, TURN, END_OF_TEXT = range(4)


@dataclass(frozen=True)
class Vocab:
    """Control tokens, then user-defined ones, the 256 bytes, and longer `words`."""

    kind: str = "bpe"
    control: tuple[str, ...] = CONTROL
    user_defined: tuple[str, ...] = ()
    words: tuple[bytes, ...] = ()
    add_bos: bool = False

    @property
    def entries(self):
        single = [bytes([byte]) for byte in range(256)]
        return [*self.control, *self.user_defined, *single, *self.words]

    def id(self, entry):
        """A special token is given as str, any other as bytes."""
        return self.entries.index(entry)

    def write(self, writer):
        specials = [*self.control, *self.user_defined]
        types = [TokenType.CONTROL] * len(self.control)
        types += [TokenType.USER_DEFINED] * len(self.user_defined)
        if self.kind == "bpe":
            alphabet = gguf.vocab.bytes_to_unicode()
            plain = ["".join(map(alphabet.get, e)) for e in self.entries[len(specials) :]]
            types += [TokenType.NORMAL] * len(plain)
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre("gpt-2")
            pairs = [" ".join(word) for word in plain[256:] if len(word) == 2]
            writer.add_token_merges(pairs or ["ÿ ÿÿ"])
        else:
            plain = [f"<0x{byte:02X}>" for byte in range(256)]
            plain += [word.decode().replace(" ", "▁") for word in self.words]
            types += [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(self.words)
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([0.0] * len(types))
        writer.add_token_list(specials + plain)
        writer.add_token_types(types)
        writer.add_bos_token_id(BOS)
        writer.add_eos_token_id(EOS)
        writer.add_add_bos_token(self.add_bos)


def write_random_model(
    path,
    *,
    vocab=None,
    template=CHATML,
    context=4096,
    seed=0,
    layers=2,
    width=64,
    nan_token=None,
    dtype=np.float32,
):
    """Every token of the prompt, and its position, bears on the reply."""
    vocab, random = vocab or Vocab(), np.random.default_rng(seed)

    def matrix(rows, scale=1.0):
        return random.normal(0, scale / width**0.5, (rows, width))

    size = len(vocab.entries)
    tensors = {"token_embd": matrix(size, 4), "output": matrix(size, 3)}
    if nan_token is not None:
        tensors["token_embd"][nan_token] = np.nan
    for layer in range(layers):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            tensors[f"blk.{layer}.{name}"] = matrix(width, 1.3)
        for name in ("ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = matrix(width)
    return _write(path, vocab, template, context, width, layers, tensors, dtype)


def write_scripted_model(path, script, *, vocab=None, template=CHATML, context=4096):
    """Greedily it says `script`, then EOS, after any prompt that does not end in one of those.

    Each token's successor is fixed, so a token can stand in the script only once. Longer pieces
    are added to the vocabulary.
    """
    vocab = vocab or Vocab()
    extra = [piece for piece in script if piece not in vocab.entries]
    vocab = Vocab(**{**vars(vocab), "words": (*vocab.words, *extra)})
    size = len(vocab.entries)
    width = -(-size // 64) * 64
    ids = [vocab.id(piece) for piece in script]
    assert len(set(ids)) == len(ids)
    successors = dict.fromkeys(range(size), ids[0]) | dict(pairwise([*ids, EOS]))
    output = np.zeros((size, width))
    output[list(successors.values()), list(successors)] = 2
    tensors = {"token_embd": np.eye(size, width), "output": output}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = np.zeros((width, width))
    return _write(path, vocab, template, context, width, 1, tensors)


def _write(path, vocab, template, context, width, layers, tensors, dtype=np.float32):
    writer = start_model(path, "llama", vocab, template, context, width, layers)
    writer.add_feed_forward_length(width)
    writer.add_head_count(width // 32)
    writer.add_head_count_kv(width // 32)
    norms = [f"blk.{n}.{name}_norm" for n in range(layers) for name in ("attn", "ffn")]
    tensors |= {name: np.ones(width) for name in [*norms, "output_norm"]}
    finish_model(writer, {f"{name}.weight": values for name, values in tensors.items()}, dtype)
    return path


def start_model(path, architecture, vocab, template, context, width, layers):
    """A writer that has the metadata which every architecture needs."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    vocab.write(writer)
    if template:
        writer.add_chat_template(template)
    return writer


def finish_model(writer, tensors, dtype=np.float32):
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(dtype if values.ndim > 1 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
