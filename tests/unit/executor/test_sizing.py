import math
import os

import psutil
import pytest

from batchmill_worker.executor.errors import SetupError
from batchmill_worker.executor.llama.machine import Machine, memory_limit, usable_cores
from batchmill_worker.executor.llama.sizing import Footprint, choose_sizes
from batchmill_worker.protocol import Options, Sizes


def sizes(*, gpu=False, fits=1_000_000, trained=8192, state=0, **options):
    return choose_sizes(
        Options(**options), Machine(gpu, fits * 100, cores=6), trained, Footprint(100, state)
    )


def test_a_cpu_takes_no_more_cache_than_it_is_likely_to_use():
    assert sizes() == Sizes(parallel=64, context=8192, kv_cache=65_536, threads=6)
    assert sizes(trained=131_072).kv_cache == 131_072


def test_a_gpu_takes_most_of_its_free_memory_but_no_more_than_its_jobs_can_fill():
    assert sizes(gpu=True, fits=100_000) == Sizes(64, 8192, 85_000, 6)
    assert sizes(gpu=True, parallel=2).kv_cache == 16_384


def test_an_unset_context_shrinks_to_what_memory_allows():
    assert sizes(gpu=True, fits=10_000, trained=131_072).context == 8500
    assert sizes(kv_cache=1000).context == 1000


def test_recurrent_states_take_their_memory_first_and_at_most_half_of_it():
    assert sizes(gpu=True, fits=100_000, state=50_000) == Sizes(64, 8192, 56_950, 6)
    assert sizes(gpu=True, fits=100_000, state=500_000).parallel == 8


def test_a_given_context_is_never_shrunk():
    assert sizes(fits=10_000, context=9000) == Sizes(64, 9000, 9000, 6)
    with pytest.raises(SetupError, match="10,000 tokens, not 20,000"):
        sizes(fits=10_000, context=20_000)
    with pytest.raises(SetupError, match="--context 2,000 does not fit in --kv-cache 1,000"):
        sizes(context=2000, kv_cache=1000)


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, math.inf),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "5000"}, 2, 5000),
        (
            "0::/job/step",
            {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 1"},
            4,
            math.inf,
        ),
        ("0::/", {"cpu.max": "50000 100000"}, 1, math.inf),
        (
            "3:cpu,cpuacct:/a\n2:memory:/a",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "7000",
            },
            3,
            7000,
        ),
    ],
    ids=["affinity", "quota", "quota-of-a-parent", "under-one-core", "version-1"],
)
def test_threads_and_memory_follow_affinity_and_control_groups(
    tmp_path, monkeypatch, groups, files, cores, memory
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (usable_cores(tmp_path), memory_limit(tmp_path)) == (cores, memory)
