"""Which jobs an executor is given after it has died, so that only the guilty one fails."""

from batchmill.attempt import Assignment, AttemptKey, Checkpoint
from batchmill_worker.protocol import Report

# A job fails once the executor has died this often in a row with that job alone and no progress.
RETRY_BUDGET = 3


class Quarantine:
    """Suspects run again in halves. The next group joins once each of them has made progress."""

    def __init__(self) -> None:
        self._jobs: dict[AttemptKey, Assignment] = {}
        self._checkpointed: dict[AttemptKey, list[Checkpoint]] = {}
        self._strikes: dict[AttemptKey, int] = {}
        self.in_flight: set[AttemptKey] = set()
        self._unproven: set[AttemptKey] = set()
        """In flight, and with no progress since they were sent."""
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

    def note(self, report: Report) -> list[Assignment]:
        """Follow a report. Returns the jobs to send now."""
        for checkpoint in report.checkpoints:
            key = checkpoint.key
            self._checkpointed.setdefault(key, []).append(checkpoint)
            self._strikes.pop(key, None)
            self._unproven.discard(key)
        for key in report.departures():
            for record in (self._jobs, self._checkpointed, self._strikes):
                record.pop(key, None)
            self.in_flight.discard(key)
            self._unproven.discard(key)
        released: list[Assignment] = []
        # A suspect with no slot cannot prove itself, and must not keep an urgent job out.
        while self._groups and self._unproven.issubset(report.waiting):
            released += self._launch([key for key in self._groups.pop(0) if key in self._jobs])
        return released

    def after_death(self) -> AttemptKey | None:
        """Regroup what was in flight. Returns the job that has spent its budget, if one has."""
        guilty = None
        if len(self.in_flight) == 1:
            (key,) = self.in_flight
            self._strikes[key] = self._strikes.get(key, 0) + 1
            guilty = key if self._strikes[key] >= RETRY_BUDGET else None
        suspects = sorted(self._unproven or self.in_flight)
        half = len(suspects) // 2
        others = sorted(self.in_flight.difference(suspects))
        self._groups = [suspects[:half], suspects[half:], others, *(self._groups or [[]])]
        self.in_flight, self._unproven = set(), set()
        return guilty

    def _launch(self, keys: list[AttemptKey]) -> list[Assignment]:
        self.in_flight.update(keys)
        self._unproven.update(keys)
        return [self._jobs[key].after(self._checkpointed.get(key, [])) for key in keys]
