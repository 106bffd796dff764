"""`batchmill worker --gpu all`: one worker process for each device, restarted if it dies."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

from batchmill.errors import BatchmillError, InputError, ModelError
from batchmill.terminal import interrupt_once, start_logging
from batchmill_worker.config import WorkerConfig
from batchmill_worker.service import Service, serve

logger = logging.getLogger(__name__)

_COMMAND = [sys.executable, "-P", "-m", "batchmill_worker.launcher"]
_REFUSED = 2
_RESTART_SECONDS = 2
_STOP_SECONDS = 9.5


class _Member:
    def __init__(self, config: WorkerConfig, service: Service) -> None:
        self.name = f"the worker on GPU {config.gpus[0].number}"
        self._orders = pickle.dumps((config, service))
        self._start()

    def _start(self) -> None:
        self.process = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, start_new_session=True)
        self._restart_at: float | None = None
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(self._orders)
            self.process.stdin.flush()

    def tend(self) -> bool:
        """False once it has left for good: it was idle, or its device or model is unusable."""
        code = self.process.poll()
        if code in (0, _REFUSED):
            return False
        if code is not None and self._restart_at is None:
            logger.warning("%s died with status %d; restarting it", self.name, code)
            self._restart_at = time.monotonic() + _RESTART_SECONDS
        if self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._start()
        return True


def serve_all(configs: list[WorkerConfig], service: Service) -> None:
    """Each worker's metrics are on the next port."""
    members: list[_Member] = []
    try:
        for index, config in enumerate(configs):
            port = service.metrics_port and service.metrics_port + index
            members.append(_Member(config, replace(service, metrics_port=port)))
        while sum(member.tend() for member in members):
            time.sleep(0.2)
    finally:
        deadline = time.monotonic() + _STOP_SECONDS
        for member in members:
            member.process.terminate()
        for member in members:
            with suppress(subprocess.TimeoutExpired):
                member.process.wait(deadline - time.monotonic())
            member.process.kill()
    if refused := [member.name for member in members if member.process.returncode]:
        raise ModelError(f"{' and '.join(refused)} could not run; the log above says why")


def _member_main() -> None:
    def stop_with_the_parent() -> None:
        os.read(0, 1)  # returns when the parent's end of the pipe closes
        os.kill(os.getpid(), signal.SIGTERM)

    config, service = pickle.load(sys.stdin.buffer)
    start_logging(timestamps=True)
    interrupt_once()
    threading.Thread(target=stop_with_the_parent, daemon=True).start()
    try:
        serve(config, service)
    except KeyboardInterrupt:
        pass
    except BatchmillError as error:
        logger.error("GPU %d: %s", config.gpus[0].number, error)
        sys.exit(_REFUSED if isinstance(error, InputError | ModelError) else 1)


if __name__ == "__main__":
    _member_main()
