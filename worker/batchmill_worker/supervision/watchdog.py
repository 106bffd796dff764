"""Notice that an executor has been at one thing for too long."""

from time import monotonic

# The most of the limit that can pass between two looks: a machine that was suspended has not hung.
_LONGEST_GAP = 1 / 4


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._task: object = None
        self._spent = 0.0
        self._looked_at = monotonic()

    def has_hung(self, task: object) -> bool:
        """`task` is what the executor is at now, and is false for nothing."""
        now = monotonic()
        gap = min(now - self._looked_at, self.seconds * _LONGEST_GAP)
        self._spent = self._spent + gap if task and task == self._task else 0
        self._task, self._looked_at = task, now
        return self._spent >= self.seconds
