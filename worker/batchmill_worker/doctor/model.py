"""Load a model as a worker would, and try it."""

from collections.abc import Iterator
from dataclasses import replace

from batchmill.errors import BatchmillError
from batchmill.settings import Settings
from batchmill_worker.config import WorkerConfig, plan_workers
from batchmill_worker.doctor import correctness, speed
from batchmill_worker.doctor.finding import Finding, size
from batchmill_worker.doctor.trial import open_trial
from batchmill_worker.protocol import Options, Ready


def check_model(
    settings: Settings, model: str, options: Options, gpu: str | None
) -> Iterator[Finding]:
    """With `--gpu all`, on the first GPU."""
    try:
        # Draft tokens would make the speeds depend on what the model happens to say.
        configs = plan_workers(settings, model, "doctor", replace(options, drafts=False), gpu)
        yield from _try(configs[0])
    except BatchmillError as error:
        yield Finding("model", str(error), "problem")


def _try(config: WorkerConfig) -> Iterator[Finding]:
    setup, hang_seconds = config.setup(), config.settings.hang_seconds
    yield Finding("model", f"{config.model.path.name}, fingerprint {config.fingerprint}")
    speeds = {}
    with open_trial(replace(setup, reports_memory=True), hang_seconds) as trial:
        yield from _memory_plan(config, trial.ready)
        # In this order: the first starts a GPU's sampling, and the last pauses it.
        if trial.ready.gpu_names:
            yield correctness.check_sampling(trial)
        for parallel, rate in speed.measure_speeds(trial):
            speeds[parallel] = rate
            yield Finding("speed", f"{rate:,.0f} tokens/s with --parallel {parallel}")
        replies = correctness.sample_replies(trial)
    plain = replace(setup, options=correctness.reference_options(config.options))
    with open_trial(plain, hang_seconds) as reference:
        yield correctness.compare(replies, correctness.sample_replies(reference))
    for flags in speed.recommend(speeds, trial.ready, config.options):
        yield Finding("recommended", flags)


def _memory_plan(config: WorkerConfig, ready: Ready) -> Iterator[Finding]:
    sizes = ready.sizes
    flags = (
        f"--parallel {sizes.parallel} --context {sizes.context} --kv-cache {sizes.kv_cache} "
        f"--kv-type {sizes.kv_type} --batch-size {sizes.batch_size} --threads {sizes.threads}"
    )
    yield Finding("plan", f"on {config.device(ready)}: {flags}")
    if not sizes.full_windows:
        yield Finding("plan", "layers with a sliding window keep only that window")
    for name, use in zip([*ready.gpu_names, "main memory"], ready.memory, strict=True):
        parts = f"weights {size(use.weights)}, cache {size(use.cache)}, buffers {size(use.compute)}"
        yield Finding("memory", f"{name}: {parts}")
    yield from (Finding("plan", warning, "warning") for warning in ready.warnings)
