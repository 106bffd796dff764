"""Read how stored work stands and what came of it, for both clients and the command line."""

from typing import TYPE_CHECKING

from batchmill.client.connections import Connections
from batchmill.exports.export import Export
from batchmill.exports.flat import FlatTable
from batchmill.record import Records
from batchmill.result import BatchStatus, Result
from batchmill.store.queue import controls
from batchmill.store.read import progress, results
from batchmill.store.read.records import result_of
from batchmill.store.submit.spool import ReplyClasses

if TYPE_CHECKING:
    import pyarrow


def batch_status(connections: Connections, batch_id: str) -> BatchStatus:
    controls.expire_overdue(connections.database, batch_id)
    return progress.of_batch(connections.database, batch_id)


def overview(connections: Connections) -> progress.Overview:
    controls.expire_overdue(connections.database)
    return progress.overview(connections.database)


def typed(reply_classes: ReplyClasses, result: Result) -> Result:
    """Have `parsed` give instances of the classes that the requests named."""
    for choice in result.choices if reply_classes else ():
        choice._reply_class = reply_classes.get(choice._schema_key)
    return result


def typed_result_of(reply_classes: ReplyClasses, job: Records) -> Result:
    return typed(reply_classes, result_of(job))


def to_arrow(connections: Connections, batch_id: str) -> "pyarrow.Table":
    from batchmill.exports.arrow_output import to_table

    database = connections.database
    progress.find_batch(database, batch_id)  # which raises if the batch is gone
    table = FlatTable(results.layout_of(database, batch_id))
    return to_table(table, table.rows(results.in_input_order(database, batch_id, with_rows=True)))


def export_batch(connections: Connections, batch_id: str, export: Export) -> None:
    """Write its results so far, in input order."""
    jobs = results.in_input_order(connections.database, batch_id, with_rows=export.is_flat)
    export.write(results.layout_of(connections.database, batch_id), jobs)


def check_export(connections: Connections, batch_id: str, export: Export) -> None:
    """Refuse an export that would replace the file that the batch was read from."""
    export.spare_input(results.layout_of(connections.database, batch_id))
