"""Stand-ins for the executor, by which the worker loop is tested with no processes."""

from collections import deque

from batchmill.attempt import Assignment
from batchmill_worker.loop.in_flight import InFlight
from batchmill_worker.protocol import Ready, Sizes

READY = Ready([], Sizes(parallel=2, context=64, kv_cache=64, threads=1), 64)


def assignments(*names, **fields):
    return [Assignment(name, 1, "{}", 0, **fields) for name in names]


class NotingExecutor:
    def __init__(self):
        self.submitted, self.withdrawn = [], []

    def submit(self, jobs):
        self.submitted += jobs

    def withdraw(self, keys):
        self.withdrawn += keys


def in_flight_with_executor(parallel=2):
    executor = NotingExecutor()
    return InFlight(parallel, executor, lambda *_: None), executor


class ScriptedChild:
    """It gives, or raises, what is put in `script`, and is otherwise silent."""

    def __init__(self, setup, script):
        self.setup, self.script = setup, deque(script)
        self.received, self.killed = [], False

    def send(self, message):
        self.received.append(message)

    def receive(self, _timeout):
        if isinstance(message := self.script.popleft() if self.script else None, Exception):
            raise message
        return message

    def kill(self):
        self.killed = True
