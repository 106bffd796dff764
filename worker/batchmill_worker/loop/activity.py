"""A worker's running figures, for `status`, the progress bar and the metrics."""

import time
from collections import Counter, deque

from batchmill.result import Status
from batchmill_worker.protocol import Report

_RATE_SECONDS = 10


class Activity:
    def __init__(self) -> None:
        self.generated_tokens = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.kv_used = 0
        self.ended: Counter[Status] = Counter()
        self._samples: deque[tuple[float, int]] = deque([(time.monotonic(), 0)])

    def note(self, report: Report) -> None:
        self.generated_tokens += report.generated_tokens
        self.kv_used = report.kv_used
        for outcome in report.outcomes:
            self.prompt_tokens += outcome.prompt_tokens
            self.cached_tokens += outcome.cached_tokens

    def sample_rate(self) -> float:
        """Generated tokens a second, of late. For one thread, which calls it regularly."""
        now = time.monotonic()
        while len(self._samples) > 1 and now - self._samples[0][0] > _RATE_SECONDS:
            self._samples.popleft()
        then, tokens = self._samples[0]
        self._samples.append((now, self.generated_tokens))
        return (self.generated_tokens - tokens) / max(now - then, 1e-3)
