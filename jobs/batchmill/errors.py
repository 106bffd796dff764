"""The errors batchmill raises on purpose. Each message is fit to show to a user."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchmill.result import Result


class BatchmillError(Exception):
    """Base of every error below."""


class InputError(BatchmillError, ValueError):
    """A request, file, option or setting was refused. Nothing was stored."""


class RefusedFileError(InputError):
    """`faults` has a line for each."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class NotFoundError(BatchmillError, LookupError):
    """No job or batch has that id or name."""


class DatabaseError(BatchmillError):
    """The database cannot be reached or used."""


class DatabaseUnavailableError(DatabaseError):
    """The database may well answer later, so whoever can wait does."""


class DatabasePermissionError(DatabaseError):
    """This connection may not do that, though it may still be able to read."""


class BrokerError(BatchmillError):
    """Redis cannot be reached or used."""


class ModelError(BatchmillError):
    """A model cannot be found, converted or loaded."""


class JobRestartedError(BatchmillError):
    """A job began again under another model, so the text streamed so far is not its text."""


class JobFailedError(BatchmillError):
    """A job ended without succeeding. `result` is its stored record."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        reason = f": {self.result.error.message}" if self.result.error else ""
        return f"{self.result.job_id} {self.result.status}{reason}"
