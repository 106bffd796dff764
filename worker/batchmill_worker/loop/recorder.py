"""Commit the executor's reports, in groups and away from the decode loop."""

from collections.abc import Callable
from queue import SimpleQueue

from batchmill.errors import DatabaseUnavailableError
from batchmill.store.db.database import Database
from batchmill.store.queue import outcomes
from batchmill.store.queue.changes import Ended
from batchmill_worker.loop.activity import Activity
from batchmill_worker.loop.in_flight import Holdings
from batchmill_worker.loop.outage import Outage
from batchmill_worker.protocol import Report
from batchmill_worker.supervision.supervisor import Supervisor


class Recorder:
    """`collect` and `commit` each take a thread, so that a slow database never stalls a step."""

    def __init__(
        self,
        database: Database,
        holdings: Holdings,
        activity: Activity,
        outage: Outage,
        on_ended: Callable[[list[Ended]], None],
    ) -> None:
        self._database = database
        self._holdings = holdings
        self._activity = activity
        self._outage = outage
        self._on_ended = on_ended
        self._reports: SimpleQueue[Report | None] = SimpleQueue()

    def collect(self, executor: Supervisor) -> None:
        try:
            while report := executor.receive():
                self._activity.note(report)
                self._holdings.without_slot = frozenset(report.waiting)
                if report.checkpoints or report.departures():
                    self._reports.put(report)
        finally:
            self._reports.put(None)

    def commit(self) -> None:
        """Whatever is reported during one commit goes into the next, together."""
        is_open = True
        while is_open:
            reports = [self._reports.get()]
            reports += [self._reports.get() for _ in range(self._reports.qsize())]
            is_open, group = all(reports), Report()
            for report in filter(None, reports):
                group.outcomes += report.outcomes
                group.checkpoints += report.checkpoints
                group.withdrawn += report.withdrawn
            if not any(reports):
                return
            ended = self._record(group)
            self._holdings.let_go(group.departures())
            self._activity.ended.update(job.status for job in ended)
            if ended:
                self._on_ended(ended)

    def _record(self, group: Report) -> list[Ended]:
        while True:
            try:
                return outcomes.record(
                    self._database, group.outcomes, group.checkpoints, group.withdrawn
                )
            except DatabaseUnavailableError as error:
                self._outage.back_off(error)
