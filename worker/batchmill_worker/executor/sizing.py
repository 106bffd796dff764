"""Choose the sizes that the user left open."""

from batchmill_worker.executor.errors import SetupError
from batchmill_worker.executor.machine import Machine
from batchmill_worker.executor.protocol import Options, Sizes

_PARALLEL = 64
# A GPU is the worker's own. Main memory is shared with others.
_GPU_MEMORY_SHARE = 0.85
_CPU_MEMORY_SHARE = 0.4
# llama.cpp zeroes the whole cache at start, so on a CPU it takes no more than is likely used.
_CPU_TOKENS_PER_JOB = 1024


def choose_sizes(options: Options, machine: Machine, trained: int, cell_bytes: int) -> Sizes:
    parallel = options.parallel or _PARALLEL
    context = options.context or trained
    fits = max(0, machine.free_bytes) // cell_bytes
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
            "lower --context or --kv-cache, or take a smaller model"
        )
    if options.context and options.context > kv_cache:
        raise SetupError(f"--context {context:,} does not fit in --kv-cache {kv_cache:,}")
    return Sizes(parallel, min(context, kv_cache), kv_cache, options.threads or machine.cores)
