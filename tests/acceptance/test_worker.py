"""Client, Redis, `batchmill worker` and PostgreSQL, as real processes."""

import json
import signal
from contextlib import closing

import psutil
import pytest
import redis

from batchmill import JobFailedError
from batchmill.dispatch import TICKET_TASK, Broker, queue_name
from tests.support.commands import parse_jsonl, wait_until, write_jsonl
from tests.support.tiny_models import write_scripted_model

LONG = {"max_tokens": 3000, "ignore_eos": True}


def test_jobs_and_batches_go_through_the_worker_of_their_model(fleet):
    for name in ("one", "two"):
        fleet.start_worker(write_scripted_model(fleet.folder / f"{name}.gguf", [name.encode()]))
    client = fleet.client
    assert client.enqueue("Hi", model="two", temperature=0).result(timeout=30).text == "two"
    with pytest.raises(JobFailedError, match=r"5019 tokens.*context of 4096"):
        client.enqueue("x" * 5000, model="one").result(timeout=30)

    rows = [{"prompt": f"{n}", "model": ["one", "two"][n % 2]} for n in range(300)]
    submitted = fleet.run(
        "submit", write_jsonl(fleet.folder / "in.jsonl", rows), "--temperature", 0
    )
    (batch_id,) = submitted.stdout.splitlines()
    results = list(client.batch(batch_id).as_completed(timeout=60))
    assert len(results) == 300
    assert {(r.model, r.text, r.attempts) for r in results} == {
        ("one",) * 2 + (1,),
        ("two",) * 2 + (1,),
    }
    export = parse_jsonl(fleet.run("results", batch_id).stdout)
    assert [line["custom_id"] for line in export] == [str(n + 1) for n in range(300)]


def test_one_worker_keeps_many_jobs_in_one_running_batch(fleet, tiny_model):
    fleet.start_worker(tiny_model, "--parallel", 8, PROBE_STEP_SECONDS=0.02)
    slow = [fleet.client.enqueue(f"{n}", model="tiny", **LONG) for n in range(7)]
    assert fleet.client.enqueue("Hi", model="tiny", max_tokens=2).result(timeout=30).attempts == 1
    for job in slow:
        with pytest.raises(TimeoutError):
            job.result(timeout=0)
    (worker,) = json.loads(fleet.run("status", "--json").stdout)["workers"]
    assert (worker["model"], worker["running"]) == ("tiny", 7)


def test_status_shows_a_batch_that_no_worker_serves(fleet, tiny_model):
    fleet.start_worker(tiny_model, "--alias", "served")
    batch = fleet.client.submit(["Hi"], model="gpt-4o")
    message = "no worker serves gpt-4o; the models served are: served"
    assert message in fleet.run("status", batch.id).stdout
    assert message in fleet.run("status").stdout
    assert "1 job left out" in fleet.run("results", batch.id).stderr


def test_celery_sees_the_work_and_a_full_worker_leaves_tickets_to_others(
    fleet, tiny_model, broker_url
):
    fleet.start_worker(tiny_model, "--parallel", 2, PROBE_STEP_SECONDS=0.05)
    fleet.client.submit(["Hi"] * 10, model="tiny", **LONG)
    with closing(Broker(broker_url)) as broker, redis.Redis.from_url(broker_url) as server:

        def active():
            (tasks,) = broker.app.control.inspect(limit=1, timeout=10).active().values()
            return [task["name"] for task in tasks]

        # One task feeds the jobs that were claimed, and one waits for room.
        wait_until(lambda: active() == [TICKET_TASK] * 2)
        for _ in range(3):
            broker.app.send_task(TICKET_TASK, queue=queue_name("tiny"))
        assert active() == [TICKET_TASK] * 2
        assert server.llen("batchmill:model.tiny") >= 3


def test_a_worker_that_is_stopped_hands_its_jobs_back(fleet, tiny_model):
    worker = fleet.start_worker(tiny_model, "--parallel", 2, PROBE_STEP_SECONDS=0.05)
    batch = fleet.client.submit(["Hi"] * 10, model="tiny", **LONG)
    wait_until(lambda: batch.status().running)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(20) == 0
    assert (batch.status().queued, batch.status().served_models) == (10, [])
    assert "Traceback" not in worker.log.read_text()


def test_a_killed_workers_jobs_go_to_another_and_its_executor_ends(fleet, tiny_model):
    fleet.env["BATCHMILL_LEASE_SECONDS"] = "2"
    worker = fleet.start_worker(tiny_model, PROBE_STEP_SECONDS=5)
    batch = fleet.client.submit(["Hi"] * 3, model="tiny", max_tokens=20)
    wait_until(lambda: batch.status().running)
    (executor,) = psutil.Process(worker.pid).children()
    worker.kill()
    wait_until(lambda: not executor.is_running() or executor.status() == psutil.STATUS_ZOMBIE)
    fleet.start_worker(tiny_model)
    assert [(r.status, r.attempts) for r in batch.as_completed(30)] == [("succeeded", 2)] * 3


def test_work_goes_on_after_redis_restarts_empty(fleet, tiny_model, redis_server):
    fleet.start_worker(tiny_model, "--parallel", 2, PROBE_STEP_SECONDS=0.01)
    batch = fleet.client.submit(["Hi"] * 30, model="tiny", max_tokens=10, ignore_eos=True)
    wait_until(lambda: batch.status().succeeded)
    redis_server.stop()
    late = fleet.client.enqueue("Hi", model="tiny", max_tokens=1)
    wait_until(lambda: not batch.status().running)
    assert batch.status().queued, "every claim starts from a ticket"
    redis_server.start()
    assert [(r.status, r.attempts) for r in batch.as_completed(60)] == [("succeeded", 1)] * 30
    assert late.result(timeout=30).usage.completion_tokens == 1
