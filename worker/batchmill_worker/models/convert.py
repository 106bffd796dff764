"""Converts a Llama safetensors model to GGUF, once."""

import hashlib
import logging
import os
from pathlib import Path

import gguf
from filelock import FileLock

from batchmill.errors import ModelError
from batchmill_worker.models.architecture import LlamaConfig, read_config
from batchmill_worker.models.source import Source
from batchmill_worker.models.tokenizer import TOKENIZER_FILES, Tokenizer, read_tokenizer
from batchmill_worker.models.weights import Weight, read_weights, weight_files

log = logging.getLogger(__name__)

# Raise this whenever the same source would give other bytes, so that cached files are made anew.
CONVERTER_VERSION = 1


def convert(source: Source) -> Path:
    """The cached GGUF file for `source`, written first if there is none."""
    # Whatever the small files show is refused before the weights are downloaded.
    config = read_config(source)
    tokenizer = read_tokenizer(source, config)
    files = weight_files(source, config)

    target = _cache_path(source, ["config.json", *TOKENIZER_FILES, *files])
    if target.exists():
        return target

    weights = read_weights(source, config, files)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                log.info("Converting %s to %s", source.name, target)
                _write(target, config, tokenizer, weights)
    except OSError as error:
        raise ModelError(
            f"cannot write {target}: {error.strerror or error}; "
            "make room there, or set XDG_CACHE_HOME to another folder"
        ) from error
    return target


def _cache_path(source: Source, files: list[str]) -> Path:
    digest = hashlib.sha256(str(CONVERTER_VERSION).encode())
    for file in sorted(source.files.intersection(files)):
        # The hub's cache links to blobs named by content, so a commit that changes none of these
        # files keeps the key.
        path = source.fetch(file).resolve()
        stat = path.stat()
        digest.update(repr((file, str(path), stat.st_size, stat.st_mtime_ns)).encode())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    name = Path(source.name).resolve().name
    return root / "batchmill" / f"{name}-{digest.hexdigest()[:16]}.gguf"


def _write(target: Path, config: LlamaConfig, tokenizer: Tokenizer, weights: list[Weight]) -> None:
    # The lock makes a fixed name safe, and the next run overwrites what a killed one left.
    partial = target.with_suffix(".partial")
    # No name or date goes into the file: the same source gives the same fingerprint anywhere.
    writer = gguf.GGUFWriter(partial, "llama")
    config.write(writer)
    tokenizer.write(writer)
    for weight in weights:
        spec, nbytes = weight.spec, weight.size * weight.dtype.itemsize
        writer.add_tensor_info(spec.gguf_name, spec.shape, weight.dtype, nbytes, weight.gguf_type)

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in weights:
            writer.write_tensor_data(weight.read())
        writer.flush()
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
        writer.close()
