"""Ride out a server that is down, without flooding it or the log."""

import logging
import math
import time

from batchmill.errors import BatchmillError

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_WARNING_SECONDS = 30


class Outage:
    def __init__(self) -> None:
        self._pause = _FIRST_PAUSE_SECONDS
        self._warned_at = self._failed_at = -math.inf

    @property
    def _seconds_since(self) -> float:
        return time.monotonic() - self._failed_at

    def is_past(self, seconds: float) -> bool:
        """Whether everyone has had this long since the server came back, pauses included."""
        return self._seconds_since > seconds + 2 * _LONGEST_PAUSE_SECONDS

    def back_off(self, error: BatchmillError) -> None:
        if self._seconds_since > _WARNING_SECONDS:
            self._pause = _FIRST_PAUSE_SECONDS
        self._failed_at = time.monotonic()
        if self._failed_at - self._warned_at > _WARNING_SECONDS:
            self._warned_at = self._failed_at
            logger.warning("%s; nothing is lost, and it is being tried again", error)
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
