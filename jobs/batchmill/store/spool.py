"""Hold a batch's requests until all are known to be good, in constant memory."""

import hashlib
import json
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Self

from pydantic import BaseModel

from batchmill.errors import DatabaseError, InputError
from batchmill.request import MAX_REQUEST_BYTES, Request, reply_class_of, structure_of
from batchmill.result import Endpoint
from batchmill.store.sort_key import sort_key

ReplyClasses = dict[str | None, type[BaseModel]]
"""The pydantic classes that requests gave as `response_format`, by `schema_key`."""

_CHUNK_ROWS = 2000
_CHUNK_BYTES = 8 * 2**20


class JobRow(NamedTuple):
    """A request as it is stored."""

    model: str
    sort_key: bytes
    custom_id: str | None
    endpoint: Endpoint
    seed: int
    metadata: str | None
    prompt: str | None
    body: str
    schema_key: str | None

    @classmethod
    def of(cls, request: Request) -> Self:
        if request.model is None:
            raise InputError("model: is missing; name one in the request or for the whole batch")
        body = request.model_dump_json(exclude_none=True, exclude={"custom_id", "metadata"})
        metadata = None
        if request.metadata is not None:
            metadata = json.dumps(request.metadata, ensure_ascii=False)
        size = len(body.encode()) + len((metadata or "").encode())
        if size > MAX_REQUEST_BYTES:
            raise InputError(f"is {size:,} bytes as JSON; the limit is {MAX_REQUEST_BYTES:,}")
        asked = (m.content for m in reversed(request.messages or ()) if m.role == "user")
        # -1 asks for a random seed in llama.cpp and vLLM. 53 bits survive any JSON reader.
        seed = secrets.randbits(53) if request.seed is None or request.seed == -1 else request.seed
        return cls(
            model=request.model,
            sort_key=sort_key(request),
            custom_id=request.custom_id,
            endpoint="chat" if request.messages else "completion",
            seed=seed,
            metadata=metadata,
            prompt=next(asked, request.prompt if isinstance(request.prompt, str) else None),
            body=body,
            schema_key=_schema_key(request),
        )


def _schema_key(request: Request) -> str | None:
    structure = structure_of(request)
    if structure is None or structure.kind != "json":
        return None
    return hashlib.blake2b(structure.source.encode(), digest_size=8).hexdigest()


def reply_classes_of(request: Request) -> ReplyClasses:
    reply_class = reply_class_of(request)
    return {_schema_key(request): reply_class} if reply_class else {}


class Spool:
    """A temporary SQLite file. It lets a pipe or a slow generator be read just once."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """The number of requests for each model."""
        self.reply_classes: ReplyClasses = {}
        self._digest = hashlib.sha256()
        self._file = sqlite3.connect("")
        self._file.execute(f"CREATE TABLE spool (origin, {', '.join(JobRow._fields)})")
        self._file.execute("CREATE UNIQUE INDEX ids ON spool (custom_id)")
        self._insert = f"INSERT INTO spool VALUES (?{', ?' * len(JobRow._fields)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, request: Request, origin: str) -> None:
        """`origin`, such as "line 7", names this request when a later one repeats its id."""
        row = JobRow.of(request)
        try:
            self._file.execute(self._insert, (origin, *row))
        except sqlite3.IntegrityError:
            query = "SELECT origin FROM spool WHERE custom_id = ?"
            (first,) = self._file.execute(query, (row.custom_id,)).fetchone()
            raise InputError(f"custom_id: {row.custom_id!r:.80} is also used by {first}") from None
        except sqlite3.OperationalError as error:
            raise DatabaseError(
                f"cannot hold the requests in a temporary file: {error}; set TMPDIR"
            ) from error
        self.counts[row.model] += 1
        self.reply_classes |= reply_classes_of(request)
        self._digest.update(json.dumps([row.custom_id, row.metadata, row.body]).encode())

    def digest(self) -> str:
        """The same for the same requests, however their file was formatted."""
        return self._digest.hexdigest()

    def chunks(self) -> Iterator[list[JobRow]]:
        """The rows in order, in groups that make a short transaction each."""
        chunk: list[JobRow] = []
        size = 0
        for _, *values in self._file.execute("SELECT * FROM spool ORDER BY rowid"):
            row = JobRow(*values)
            chunk.append(row)
            size += len(row.body) + len(row.metadata or "")
            if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk
