"""Every kind of wait, in a thread and under asyncio. The tests stand in for the worker."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

from batchmill import AsyncClient, Client, JobFailedError, NotFoundError
from batchmill.broker import Broker
from batchmill.client import polling
from batchmill.errors import DatabaseUnavailableError
from batchmill.store.db.database import Database
from batchmill.store.queue import claims, outcomes
from batchmill.store.read import progress, results
from tests.support.commands import wait_until
from tests.support.servers import free_port
from tests.support.stores import query, success, worker

WAITS = {
    "job": lambda client, batch, job, timeout: job.wait(timeout).text,
    "stream": lambda client, batch, job, timeout: "".join(job.stream(timeout)),
    "batch": lambda client, batch, job, timeout: "ok" * batch.wait(timeout).succeeded,
    "as_completed": lambda client, batch, job, timeout: next(batch.as_completed(timeout)).text,
    "cursor": lambda client, batch, job, timeout: next(client.completions(wait=timeout))[1].text,
}
each_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


def submit_one(client, url, **options):
    batch = client.submit(["Hi"], model="m", **options)
    return batch, client.job(query(url, "SELECT job_id FROM requests")[0]["job_id"])


def finish(database):
    outcomes.record(database, list(map(success, claims.claim(database, worker(), 100))))


def polling_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("batchmill-")}


@each_wait
def test_an_announcement_wakes_it(wait, client, database, database_url, broker_url, monkeypatch):
    monkeypatch.setattr(polling, "POLL_SECONDS", 3600)
    batch, job = submit_one(client, database_url)

    def finish_and_announce():
        finish(database)
        with closing(Broker(broker_url)) as broker:
            broker.announce([job.id, batch.id])

    threading.Timer(0.3, finish_and_announce).start()
    start = time.monotonic()
    assert wait(client, batch, job, 30) == "ok"
    assert time.monotonic() - start < 20, "only the last look, at the timeout, found it"


@each_wait
def test_with_no_time_it_asks_once(wait, client, database, database_url):
    batch, job = submit_one(client, database_url)
    with pytest.raises(StopIteration if wait is WAITS["cursor"] else TimeoutError):
        wait(client, batch, job, 0)
    finish(database)
    assert wait(client, batch, job, 0) == "ok"


@each_wait
def test_it_expires_an_overdue_job_with_no_worker(wait, client, database_url):
    batch, job = submit_one(client, database_url, deadline=timedelta(seconds=0.001))
    time.sleep(0.01)
    if wait is WAITS["stream"]:
        with pytest.raises(JobFailedError, match="expired"):
            wait(client, batch, job, 0)
    else:
        assert not wait(client, batch, job, 0)
    assert query(database_url, "SELECT status FROM jobs") == [{"status": "expired"}]


def test_all_ride_out_a_restart_of_the_database_with_no_redis(
    postgres_url, postgres_server, caplog
):
    with (
        Client(postgres_url, f"redis://127.0.0.1:{free_port()}/0") as client,
        closing(Database(postgres_url)) as database,
        ThreadPoolExecutor(len(WAITS)) as pool,
    ):
        batch, job = submit_one(client, postgres_url)
        postgres_server.stop()
        waiting = [pool.submit(wait, client, batch, job, 60) for wait in WAITS.values()]
        with pytest.raises(TimeoutError) as raised:
            batch.wait(0.1)
        assert isinstance(raised.value.__cause__, DatabaseUnavailableError)
        assert caplog.text.count("still waiting") == 1
        postgres_server.start()
        finish(database)
        assert [future.result() for future in waiting] == ["ok"] * len(WAITS)


def test_one_waits_error_leaves_the_others_waiting(client, database):
    kept, deleted = (client.submit(["Hi"], model="m") for _ in range(2))
    deleted.delete()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(kept.wait, 30)
        for call in (deleted.wait, deleted.to_arrow, lambda: next(deleted.as_completed())):
            with pytest.raises(NotFoundError, match=f"there is no batch '{deleted.id}'"):
                call()
        finish(database)
        assert waiting.result().succeeded == 1


def test_a_batchs_status_is_built_only_at_its_end(client, database, monkeypatch):
    built, of_batch = [], progress.of_batch
    monkeypatch.setattr(progress, "of_batch", lambda *given: built.append(1) or of_batch(*given))
    monkeypatch.setattr(polling, "POLL_SECONDS", 0.02)
    batch = client.submit(["Hi"], model="m")
    threading.Timer(0.2, finish, [database]).start()
    assert (batch.wait().done, len(list(batch.as_completed())), len(built)) == (True, 1, 1)


def test_async_waits_hold_no_thread_and_cancelled_ones_leave_none(client, database_url, broker_url):
    stored, stored_job = submit_one(client, database_url)
    others = polling_threads()

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with AsyncClient(database_url, broker_url) as waiter:
            batch, job = await waiter.batch(stored.id), await waiter.job(stored_job.id)
            series = [job.stream(), batch.as_completed(), waiter.completions(wait=None)]
            calls = [job.wait(), batch.wait(), *map(anext, series)]
            tasks = list(map(asyncio.ensure_future, calls))
            await asyncio.to_thread(wait_until, lambda: len(polling_threads() - others) == 2)
            assert not any(task.done() for task in tasks)
            for task in tasks:
                task.cancel()
            await asyncio.to_thread(wait_until, lambda: polling_threads() <= others)
            assert (await job.cancel(), (await job.wait(20)).status) == (1, "cancelled")

    asyncio.run(main())


def test_a_stream_of_pages_keeps_one_thread(client, database, monkeypatch):
    threads, ended_after = set(), results.ended_after

    def noting(*given, **options):
        threads.add(threading.current_thread())
        return ended_after(*given, **options)

    monkeypatch.setattr(polling, "POLL_SECONDS", 30)
    monkeypatch.setattr(results, "_PAGE_JOBS", 1)
    monkeypatch.setattr(results, "ended_after", noting)
    batch = client.submit(["Hi"] * 20, model="m")
    finish(database)
    assert (len(list(batch.as_completed())), len(threads)) == (20, 1)
