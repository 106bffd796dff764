"""What a long-running service needs of the client: keys, cursors, asyncio, threads and forks."""

import asyncio
import inspect
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import Engine, event

import batchmill
from batchmill import AsyncClient, Client, DatabaseError, InputError, JobFailedError, NotFoundError
from batchmill.store.queue import claims, outcomes
from tests.support.servers import free_port
from tests.support.stores import checkpoint, query, success, worker


def finish(database, count=10_000):
    outcomes.record(database, list(map(success, claims.claim(database, worker(), count))))


def test_a_repeat_under_one_key_gives_the_first_even_at_once(client, database_url):
    def store(_):
        job = client.enqueue("Hi", model="m", idempotency_key="j")
        return job.id, client.submit(["a", "b"], model="m", name="n", idempotency_key="b").id

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(store, range(12)))) == 1
    assert len(query(database_url, "SELECT * FROM jobs")) == 3


def test_other_content_under_a_key_is_refused_until_the_first_is_deleted(client):
    job = client.enqueue("Hi", model="m", idempotency_key="j")
    batch = client.submit(["Hi"], model="m", idempotency_key="b")
    for other in ({"max_tokens": 5}, {"model": "x"}, {"priority": 1}, {"metadata": {"a": 1}}):
        with pytest.raises(InputError, match=f"'j' was used for {job.id}"):
            client.enqueue("Hi", **{"model": "m", **other}, idempotency_key="j")
        with pytest.raises(InputError, match=f"'b' was used for {batch.id}"):
            client.submit(["Hi"], **{"model": "m", **other}, idempotency_key="b")
    with pytest.raises(InputError, match="'b' was used"):
        client.enqueue("Hi", model="m", idempotency_key="b")
    job.delete()
    batch.delete()
    assert client.enqueue("Other", model="m", idempotency_key="b").id != job.id
    assert client.submit(["Other"], model="m", idempotency_key="j").id != batch.id


def test_completions_go_on_from_a_cursor_across_batches_and_repeat_a_retried_job(client, database):
    alone, batch = client.enqueue("Hi", model="m"), client.submit(["a"] * 250, model="m")
    alone.cancel()
    finish(database)
    completions = list(client.completions())
    assert [result.batch_id for _, result in completions] == [None] + [batch.id] * 250
    assert list(client.completions(after=completions[99][0])) == completions[100:]
    assert list(client.completions(after=completions[-1][0])) == []
    alone.retry()
    threading.Timer(0.1, finish, [database]).start()
    _, again = next(client.completions(after=completions[-1][0], wait=None))
    assert (again.job_id, again.status) == (alone.id, "succeeded")


def test_the_completions_does_not_take_an_outage_for_its_end(broker_url):
    with Client(f"postgresql://me@127.0.0.1:{free_port()}/db", broker_url) as client:
        with pytest.raises(DatabaseError):
            list(client.completions())
        with pytest.raises(InputError, match="after: must be"):
            list(client.completions(after="7"))


@pytest.mark.parametrize("name", ["Client", "Job", "Batch"])
def test_the_async_classes_have_the_same_methods(name):
    def methods(owner):
        found = inspect.getmembers(getattr(batchmill, owner), inspect.isfunction)
        return {
            method: [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
            for method, f in found
            if not method.startswith("_")
        }

    assert methods(f"Async{name}") == methods(name)


def test_the_async_client_runs_no_sql_on_the_loop(database, database_url, broker_url):
    async def prompts():
        for prompt in "ab":
            yield prompt

    async def main():
        async with AsyncClient(database_url, broker_url) as client:
            job = await client.enqueue("Hi", model="m")
            (taken,) = await asyncio.to_thread(claims.claim, database, worker(), 1)
            await asyncio.to_thread(outcomes.record, database, [], [checkpoint(taken, 0, "o")])
            pieces = (await client.job(job.id)).stream()
            assert await anext(pieces) == "o"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(job.result(), 0.05)
            await asyncio.to_thread(outcomes.record, database, [success(taken)])
            assert ([piece async for piece in pieces], (await job.result()).text) == (["k"], "ok")
            batch = await client.submit(prompts(), model="m", name="n")
            with pytest.raises(TimeoutError, match=batch.id):
                await batch.wait(0.05)
            assert (await batch.cancel(), await batch.retry(), await batch.extend()) == (2, 2, 0)
            await asyncio.to_thread(finish, database)
            assert [result.text async for result in batch.as_completed()] == ["ok", "ok"]
            assert await batch.wait() == await (await client.batch("n")).status()
            assert len([pair async for pair in client.completions()]) == 3

    def note(*_):
        threads.add(threading.current_thread())

    threads = set()
    event.listen(Engine, "before_cursor_execute", note)
    try:
        asyncio.run(main())
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    assert threads
    assert threading.current_thread() not in threads


def test_a_submit_leaves_the_loops_threads_to_its_source(sqlite_url, broker_url):
    async def prompts():
        yield await asyncio.to_thread(str, "Hi")

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with AsyncClient(sqlite_url, broker_url) as client:
            return await (await client.submit(prompts(), model="m")).status()

    assert asyncio.run(main()).queued == 1


def test_many_waits_share_their_queries(client, database, database_url, broker_url):
    batch = client.submit(["a"] * 600, model="m")
    job_ids = [row["job_id"] for row in query(database_url, "SELECT job_id FROM requests")]

    async def main():
        async with AsyncClient(database_url, broker_url) as waiter:
            jobs = await asyncio.gather(*map(waiter.job, job_ids))
            event.listen(waiter._connections.database._engine, "begin", transactions.append)
            threading.Timer(0.2, finish, [database]).start()
            return await asyncio.gather(*(job.result() for job in jobs))

    transactions = []
    assert [result.job_id for result in asyncio.run(main())] == job_ids
    assert len(transactions) < 30
    assert batch.status().done


def test_each_of_several_waits_ends_in_its_own_way(client):
    slow, deleted = (client.enqueue("Hi", model="m") for _ in range(2))
    late = [client.enqueue("Hi", model="m", deadline=timedelta(seconds=0.2)) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(slow.result, 0.1), *(pool.submit(j.result) for j in (deleted, *late))]
        deleted.delete()
    kinds = [type(wait.exception()) for wait in waits]
    assert kinds == [TimeoutError, NotFoundError, JobFailedError, JobFailedError]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_client_works_on_both_sides_of_a_fork(client, database_url):
    def work():
        for _ in range(15):
            job = client.enqueue("Hi", model="m")
            job.cancel()
            assert job.wait(20).job_id == job.id

    work()
    children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for child in children:
        child.start()
    work()
    client.close()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert len(query(database_url, "SELECT * FROM results WHERE status = 'cancelled'")) == 75
