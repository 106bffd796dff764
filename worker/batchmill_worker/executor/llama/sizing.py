"""Choose the sizes that the user left open."""

from typing import NamedTuple

from batchmill_worker.executor.errors import SetupError
from batchmill_worker.executor.llama.machine import Machine
from batchmill_worker.protocol import DEFAULT_BATCH_SIZE, Options, Sizes

_PARALLEL = 64
# A GPU is the worker's own. Main memory is shared with others.
_GPU_MEMORY_SHARE = 0.85
_CPU_MEMORY_SHARE = 0.4
# llama.cpp zeroes the whole cache at start, so on a CPU it takes no more than is likely used.
_CPU_TOKENS_PER_JOB = 1024
MAX_SLOTS = 256
# Extra slots, which keep the recurrent states of shared prefixes.
_SPARE_STATE_SLOTS = 2


class Footprint(NamedTuple):
    cell_bytes: int
    """What one token takes in the KV cache."""
    slot_bytes: int = 0
    """What one sequence takes however short it is: its recurrent state."""


def slots_for(parallel: int, has_state: bool) -> int:
    return min(MAX_SLOTS, parallel + _SPARE_STATE_SLOTS * has_state)


def choose_sizes(options: Options, machine: Machine, trained: int, footprint: Footprint) -> Sizes:
    batch_size = options.batch_size or DEFAULT_BATCH_SIZE
    parallel = options.parallel or min(batch_size, _default_parallel(machine, footprint))
    if parallel > batch_size:
        raise SetupError(
            f"--batch-size {batch_size} has no token for each of --parallel {parallel}"
        )
    context = options.context or trained
    states = slots_for(parallel, True) * footprint.slot_bytes
    fits = max(0, machine.free_bytes - states) // footprint.cell_bytes
    if options.kv_cache:
        kv_cache = options.kv_cache
    elif machine.on_gpu:
        kv_cache = min(parallel * context, int(fits * _GPU_MEMORY_SHARE))
    else:
        wanted = max(context, parallel * min(context, _CPU_TOKENS_PER_JOB))
        kv_cache = min(wanted, int(fits * _CPU_MEMORY_SHARE))
    if options.context and not options.kv_cache:
        kv_cache = max(kv_cache, options.context)
    if not 2 <= kv_cache <= fits:
        raise SetupError(
            f"free memory holds a KV cache of {fits:,} tokens, not {max(kv_cache, 2):,}; "
            "lower --context, --kv-cache or --parallel, or take a smaller model"
        )
    if options.context and options.context > kv_cache:
        raise SetupError(f"--context {context:,} does not fit in --kv-cache {kv_cache:,}")
    threads = options.threads or machine.cores
    return Sizes(parallel, min(context, kv_cache), kv_cache, threads, batch_size, options.kv_type)


def _default_parallel(machine: Machine, footprint: Footprint) -> int:
    """Recurrent states may take half of the free memory."""
    fit = machine.free_bytes // 2 // max(footprint.slot_bytes, 1) - _SPARE_STATE_SLOTS
    return max(1, min(_PARALLEL, fit))
