"""Which jobs an executor is given after it has died, so that only the guilty one fails."""

from collections import Counter
from collections.abc import Collection

from batchmill.attempt import Assignment, AttemptKey, Checkpoint
from batchmill_worker.protocol import Report

# A job fails once the executor has died this often in a row by its fault, and with no progress.
RETRY_BUDGET = 3


class Quarantine:
    """Suspects run again in halves. The next group joins once each of them has made progress."""

    def __init__(self) -> None:
        self._jobs: dict[AttemptKey, Assignment] = {}
        self._checkpointed: dict[AttemptKey, list[Checkpoint]] = {}
        self._strikes: Counter[AttemptKey] = Counter()
        self.sent: set[AttemptKey] = set()
        """The jobs that the executor has."""
        self._unproven: set[AttemptKey] = set()
        """Those of them with no progress since they were sent."""
        self.suspects: set[AttemptKey] = set()
        """The jobs that may have ended an executor, and have made no progress since."""
        self._groups: list[list[AttemptKey]] = []
        """These wait, in order. While there are any, new jobs join the last."""

    def add(self, assignments: list[Assignment]) -> list[Assignment]:
        """Returns the jobs to send now."""
        self._jobs.update((job.key, job) for job in assignments)
        keys = [job.key for job in assignments]
        if not self._groups:
            return self._launch(keys)
        self._groups[-1] += keys
        return []

    def holds(self, key: AttemptKey) -> bool:
        return key in self._jobs

    def note(self, report: Report) -> None:
        for checkpoint in report.checkpoints:
            self._checkpointed.setdefault(checkpoint.key, []).append(checkpoint)
            self._acquit(checkpoint.key)
        for key in report.departures():
            self._acquit(key)
            self._jobs.pop(key, None)
            self._checkpointed.pop(key, None)
            self.sent.discard(key)

    def release(self, without_slot: Collection[AttemptKey] = ()) -> list[Assignment]:
        """The jobs whose turn has come."""
        released: list[Assignment] = []
        # A suspect with no slot cannot prove itself, and must not keep an urgent job out.
        while self._groups and self._unproven.issubset(without_slot):
            released += self._launch([key for key in self._groups.pop(0) if key in self._jobs])
        return released

    def after_death(self, culprit: AttemptKey | None = None) -> AttemptKey | None:
        """Regroup what was sent. Returns the job that has spent its budget, if one has."""
        later = self._groups or [[]]
        if culprit:
            # It is known, so the others need not wait for it.
            blamed = self.sent & {culprit}
            self._groups = [sorted(self.sent - blamed), sorted(blamed), *later]
            self.suspects |= blamed
        else:
            blamed = self.sent if len(self.sent) == 1 else set()
            suspects = sorted(self._unproven or self.sent)
            half, others = len(suspects) // 2, sorted(self.sent.difference(suspects))
            self._groups = [suspects[:half], suspects[half:], others, *later]
            self.suspects.update(suspects)
        self.sent, self._unproven = set(), set()
        self._strikes.update(blamed)
        return next((key for key in blamed if self._strikes[key] >= RETRY_BUDGET), None)

    def _acquit(self, key: AttemptKey) -> None:
        del self._strikes[key]
        self._unproven.discard(key)
        self.suspects.discard(key)

    def _launch(self, keys: list[AttemptKey]) -> list[Assignment]:
        self.sent.update(keys)
        self._unproven.update(keys)
        return [self._jobs[key].after(self._checkpointed.get(key, [])) for key in keys]
