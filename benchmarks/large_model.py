"""Write a Q4_K_M model of Qwen2.5-1.5B's shape, with made-up weights: large_model FILE"""

import sys
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests.support.tiny_models import CHATML, Vocab, start_model

LAYERS, WIDTH, FEED_FORWARD, HEADS, KV_HEADS, VOCABULARY = 28, 1536, 8960, 12, 2, 151_936
Q4_K, Q6_K = GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q6_K


def blocks(random: np.random.Generator, kind: GGMLQuantizationType, rows: int, columns: int):
    """Random bytes, but for the f16 scales, which keep the weights small and centred."""
    numbers, size = GGML_QUANT_SIZES[kind]
    data = random.integers(256, size=(rows, columns // numbers, size), dtype=np.uint8)
    if kind == Q4_K:
        data[..., :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)
    else:
        data[..., -2:] = np.array([2e-5], np.float16).view(np.uint8)
    return data.reshape(rows, -1)


def write(path: Path) -> None:
    random = np.random.default_rng(0)
    vocab = Vocab(words=tuple(b" w%d" % n for n in range(VOCABULARY - len(Vocab().entries))))
    writer = start_model(path, "qwen2", vocab, CHATML, 32_768, WIDTH, LAYERS)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    kv = WIDTH // HEADS * KV_HEADS

    def add(name: str, kind: GGMLQuantizationType, rows: int, columns: int = WIDTH) -> None:
        writer.add_tensor(f"{name}.weight", blocks(random, kind, rows, columns), raw_dtype=kind)

    add("token_embd", Q6_K, VOCABULARY)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        # Q4_K_M gives these two more bits in half of the layers.
        finer, name = Q6_K if layer % 2 else Q4_K, f"blk.{layer}"
        for part, kind, rows in (("q", Q4_K, WIDTH), ("k", Q4_K, kv), ("v", finer, kv)):
            add(f"{name}.attn_{part}", kind, rows)
            writer.add_tensor(f"{name}.attn_{part}.bias", np.zeros(rows, np.float32))
        add(f"{name}.attn_output", Q4_K, WIDTH)
        add(f"{name}.ffn_gate", Q4_K, FEED_FORWARD)
        add(f"{name}.ffn_up", Q4_K, FEED_FORWARD)
        add(f"{name}.ffn_down", finer, WIDTH, FEED_FORWARD)
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{name}.{norm}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
