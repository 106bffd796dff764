"""The client for asyncio. Each step of the blocking client's own logic runs in a thread."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from batchmill.client.blocking import Client
from batchmill.client.handles import Batch, Job, succeeded
from batchmill.client.patience import Pause
from batchmill.request import RequestLike
from batchmill.result import BatchStatus, Result

if TYPE_CHECKING:
    import pyarrow

T = TypeVar("T")
H = TypeVar("H", Job, Batch)

# A pause holds no thread, and so hears no announcement from Redis.
_POLL_SECONDS = 0.25


async def _follow(steps: Iterator[T | Pause]) -> AsyncIterator[T]:
    while (step := await asyncio.to_thread(next, steps, None)) is not None:
        if isinstance(step, Pause):
            await asyncio.sleep(min(step.at_most, _POLL_SECONDS))
        else:
            yield step


def _drain(source: AsyncIterable[T], loop: asyncio.AbstractEventLoop) -> Iterator[T]:
    """For a thread other than the loop's."""

    async def take(items: AsyncIterator[T]) -> T:
        return await anext(items)

    items = aiter(source)
    while True:
        try:
            yield asyncio.run_coroutine_threadsafe(take(items), loop).result()
        except StopAsyncIteration:
            return


class _AsyncHandle(Generic[H]):
    def __init__(self, handle: H) -> None:
        self._handle: H = handle
        self.id: str = handle.id

    def __repr__(self) -> str:
        return f"Async{self._handle!r}"

    async def cancel(self) -> int:
        return await asyncio.to_thread(self._handle.cancel)

    async def retry(self) -> int:
        return await asyncio.to_thread(self._handle.retry)

    async def extend(self, max_tokens: int | None = None) -> int:
        return await asyncio.to_thread(self._handle.extend, max_tokens)

    async def delete(self) -> None:
        await asyncio.to_thread(self._handle.delete)


class AsyncJob(_AsyncHandle[Job]):
    """As `Job`. Cancelling a task that waits leaves the job running."""

    async def wait(self, timeout: float | None = None) -> Result:
        return self._handle._typed(await asyncio.wrap_future(self._handle._watch(timeout)))

    async def result(self, timeout: float | None = None) -> Result:
        return succeeded(await self.wait(timeout))

    def stream(self, timeout: float | None = None) -> AsyncIterator[str]:
        return _follow(self._handle._stream(timeout))


class AsyncBatch(_AsyncHandle[Batch]):
    """As `Batch`. Cancelling a task that waits leaves the jobs running."""

    async def status(self) -> BatchStatus:
        return await asyncio.to_thread(self._handle.status)

    async def wait(self, timeout: float | None = None) -> BatchStatus:
        (status,) = [status async for status in _follow(self._handle._wait(timeout))]
        return status

    def as_completed(self, timeout: float | None = None) -> AsyncIterator[Result]:
        return _follow(self._handle._as_completed(timeout))

    async def to_arrow(self) -> "pyarrow.Table":
        return await asyncio.to_thread(self._handle.to_arrow)


class AsyncClient:
    """As `Client`."""

    def __init__(self, database_url: str | None = None, broker_url: str | None = None) -> None:
        self._client = Client(database_url, broker_url)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def enqueue(
        self,
        request: RequestLike | None = None,
        /,
        *,
        model: str | None = None,
        priority: int = 0,
        deadline: datetime | timedelta | None = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> AsyncJob:
        fields |= {"model": model, "priority": priority, "deadline": deadline}
        fields["idempotency_key"] = idempotency_key
        return AsyncJob(await asyncio.to_thread(self._client.enqueue, request, **fields))

    async def submit(
        self,
        requests: Iterable[RequestLike] | AsyncIterable[RequestLike],
        *,
        model: str | None = None,
        name: str | None = None,
        priority: int = 0,
        deadline: datetime | timedelta | None = None,
        idempotency_key: str | None = None,
        **defaults: Any,
    ) -> AsyncBatch:
        """A plain iterable is read in another thread."""
        loop = asyncio.get_running_loop()
        if isinstance(requests, AsyncIterable):
            requests = _drain(requests, loop)
        defaults |= {"model": model, "name": name, "priority": priority, "deadline": deadline}
        defaults["idempotency_key"] = idempotency_key
        # In one of the loop's threads it could starve the very source that it waits for.
        own_thread = ThreadPoolExecutor(1)
        stored = own_thread.submit(self._client.submit, requests, **defaults)
        own_thread.shutdown(wait=False)
        return AsyncBatch(await asyncio.wrap_future(stored))

    async def job(self, job_id: str) -> AsyncJob:
        return AsyncJob(await asyncio.to_thread(self._client.job, job_id))

    async def batch(self, id_or_name: str) -> AsyncBatch:
        return AsyncBatch(await asyncio.to_thread(self._client.batch, id_or_name))

    def completions(
        self, after: int = 0, *, wait: float | None = 0
    ) -> AsyncIterator[tuple[int, Result]]:
        return _follow(self._client._completions(after, wait))
