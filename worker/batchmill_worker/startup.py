"""Start an executor for a model, and say once what it chose."""

import logging

from batchmill_worker.executor.protocol import Options, Setup
from batchmill_worker.models import ModelFile
from batchmill_worker.supervisor import Supervisor

logger = logging.getLogger(__name__)


def start_executor(model: ModelFile, alias: str, options: Options) -> Supervisor:
    executor = Supervisor(Setup(model.path, options))
    ready, sizes = executor.ready, executor.ready.sizes
    logger.info(
        f"{alias} on {ready.device}: {sizes.parallel} jobs at a time, context {sizes.context:,}, "
        f"KV cache {sizes.kv_cache:,} tokens, {sizes.threads} threads"
    )
    if sizes.context > ready.trained_context:
        logger.warning(
            f"--context exceeds the {ready.trained_context:,} tokens that the model was trained on"
        )
    return executor
