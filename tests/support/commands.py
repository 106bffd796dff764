"""The installed `batchmill` command, run as a user runs it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.servers import free_port

PROGRAM = Path(sys.executable).with_name("batchmill")
PROBE = Path(__file__).with_name("probe")
KILLED_PRODUCER = """
import os, time
from batchmill import Client
from batchmill.store.submit import spool
from batchmill.store.submit import submissions
submissions.STAGING_SECONDS = 3
def chunks(self, whole=spool.Spool.chunks):
    yield next(whole(self))
    time.sleep(1)
    os.kill(os.getpid(), 9)
spool.Spool.chunks = chunks
Client().submit(["Hi"] * 3000, model="m")
"""


def sampled_tokens(folder):
    """By all the executors that had this folder as PROBE_COUNTS."""
    return sum(int.from_bytes(file.read_bytes(), "little") for file in folder.iterdir())


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)
    return value


def has_ended(process):
    """For a `psutil.Process` that someone else has to reap."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def executor_of(worker):
    (child,) = psutil.Process(worker.pid).children()
    return child


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parse_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


class Shell:
    """A folder and an environment. Ends the processes that it started."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("BATCHMILL_")}
        # No test may reach a Redis of the developer's own on the default port.
        self.env["BATCHMILL_BROKER_URL"] = f"redis://127.0.0.1:{free_port()}/0"
        # Tests run side by side, where threads that spin would starve each other.
        self.env["OMP_WAIT_POLICY"] = "passive"
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self._started = []

    def run(self, *arguments, expect=0, stdin="", **env):
        done = subprocess.run(
            [PROGRAM, *map(str, arguments)],
            cwd=self.folder,
            env=self._environment(env),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=150,
        )
        assert done.returncode == expect, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def refusal(self, *arguments, **env):
        """The one line with which the command exits 2."""
        done = self.run(*arguments, expect=2, **env)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line

    def start(self, *arguments, **env):
        """The process's `log` is the file that gets its stderr."""
        log = self.folder / f"process-{len(self._started)}.log"
        with log.open("w") as stderr:
            process = subprocess.Popen(
                [PROGRAM, *map(str, arguments)],
                cwd=self.folder,
                env=self._environment(env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
            )
        process.log = log
        self._started.append(process)
        return process

    def begin_worker(self, model, *arguments, **env):
        return self.start("worker", "--model", model, "--threads", 1, *arguments, **env)

    def start_worker(self, model, *arguments, **env):
        """Returns once it is ready."""
        worker = self.begin_worker(model, *arguments, **env)
        wait_until(lambda: "is ready" in worker.log.read_text() or worker.poll() is not None, 120)
        assert worker.poll() is None, worker.log.read_text()
        return worker

    def close(self, show_logs=True):
        for process in self._started:
            process.kill()
            process.wait()
            if show_logs:
                print(process.log.read_text()[-3000:])

    def _environment(self, env):
        if any(name.startswith("PROBE_") for name in env):
            env["PYTHONPATH"] = PROBE
        return self.env | {name: str(value) for name, value in env.items()}
