"""The cores and memory that this process may really use, inside a container or a Slurm job too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from batchmill_worker.protocol import MemoryUse

# For what a GPU's libraries allocate as they run, which no dry run sees.
GPU_RESERVE_BYTES = 2**28
# A GPU is the worker's own. Main memory is shared with others.
_GPU_SHARE, _MAIN_SHARE = 0.85, 0.4


@dataclass(frozen=True, slots=True)
class Pool:
    """One device's memory."""

    free_bytes: int
    """With the model already loaded."""
    share: float
    """How much of that a KV cache of the default size may take."""
    is_integrated: bool = False


@dataclass(frozen=True, slots=True)
class Machine:
    gpus: list[Pool]
    main: Pool
    cores: int

    @property
    def pools(self) -> list[Pool]:
        return [*self.gpus, self.main]

    def demands(self, uses: list[MemoryUse]) -> list[int]:
        """What a context takes from each pool. An integrated GPU draws on main memory as well."""
        *on_gpus, main = (use.cache + use.compute for use in uses)
        main += sum(n for n, pool in zip(on_gpus, self.gpus, strict=True) if pool.is_integrated)
        return [*on_gpus, main]


def this_machine(gpus: list[tuple[int, bool]]) -> Machine:
    """`gpus` has each one's free bytes, and whether it is integrated."""
    pools = [Pool(free - GPU_RESERVE_BYTES, _GPU_SHARE, integrated) for free, integrated in gpus]
    return Machine(pools, Pool(free_memory(), _MAIN_SHARE), usable_cores())


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, memory_limit()))


def usable_cores(root: Path = Path("/")) -> int:
    """llama.cpp's threads spin while they wait, so more of them than cores is far slower."""
    allowed = len(os.sched_getaffinity(0))
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        limits += [quota // period for quota, period in _limits(root, "cpu", files) if quota > 0]
    return max(1, min(limits))


def memory_limit(root: Path = Path("/")) -> float:
    files = ("memory.max", "memory.limit_in_bytes")
    return min(
        (limit for f in files for (limit,) in _limits(root, "memory", [f])), default=math.inf
    )


def _limits(root: Path, controller: str, files: list[str]) -> Iterator[list[int]]:
    """The numbers in `files`, for this process's control group and each above it that sets them."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controllers.
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / p for p in (own, *own.parents)):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield [int(word) for f in files for word in (folder / f).read_text().split()]
