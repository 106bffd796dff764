"""Changes to the lanes' counts, gathered over a transaction and written once."""

from collections import Counter, defaultdict

from sqlalchemy import Connection, update

from batchmill.result import Status
from batchmill.store.db.tables import lanes


class Tally:
    def __init__(self) -> None:
        self._changes: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def add(self, lane_id: int, **amounts: int) -> None:
        self._changes[lane_id].update(amounts)

    def move(self, lane_id: int, source: Status, target: Status, count: int = 1) -> None:
        self.add(lane_id, **{source: -count, target: count})

    def write(self, connection: Connection) -> None:
        for lane_id, amounts in sorted(self._changes.items()):
            values = {name: lanes.c[name] + amount for name, amount in sorted(amounts.items())}
            connection.execute(update(lanes).where(lanes.c.id == lane_id).values(values))
