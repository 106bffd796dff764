"""The two ways in which the executor says no."""

from batchmill.result import Failure

CUDA_ADVICE = (
    "check the driver with nvidia-smi, and build for CUDA: CMAKE_ARGS=-DGGML_CUDA=on "
    "pip install --no-cache-dir --force-reinstall '.[worker]'"
)


class SetupError(Exception):
    """The model cannot be loaded, or not with these options."""


class JobError(Exception):
    """One job cannot run. The others go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message)
