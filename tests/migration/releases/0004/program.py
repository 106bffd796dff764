"""A user's program, written against the release with schema 0004. Never edit it.

It needs BATCHMILL_DATABASE_URL, BATCHMILL_BROKER_URL, and `m.gguf`, a model that answers "a".
"""

import asyncio
import csv
import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import sqlalchemy
from pydantic import BaseModel

from batchmill import AsyncClient, Client, InputError, JobFailedError, Message, Request
from batchmill_worker import count_tokens

BIN = Path(sys.executable).parent


class Verdict(BaseModel):
    good: bool


def command(*words, expect=0):
    done = subprocess.run([BIN / "batchmill", *words], capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done.stdout


def use_the_client(client):
    job = client.enqueue("Hi", model="own", temperature=0, metadata={"k": 1}, idempotency_key="j")
    result = job.result(timeout=60)
    assert (result.text, result.finish_reason, result.metadata) == ("a", "stop", {"k": 1})
    assert [result.usage.prompt_tokens] == count_tokens(["Hi"], model="m.gguf")
    assert "".join(client.job(job.id).stream(timeout=60)) == "a"

    chat = Request(messages=[Message(role="user", content="Hi")], custom_id="c", max_tokens=2)
    batch = client.submit([chat], model="own", name="mine", priority=1, ignore_eos=True)
    assert [r.finish_reason for r in batch.as_completed(timeout=60)] == ["length"]
    assert batch.extend(max_tokens=5) == 1
    status = client.batch("mine").wait(timeout=60)
    assert (status.done, status.succeeded, status.usage.completion_tokens) == (True, 1, 5)
    assert batch.to_arrow()["custom_id"].to_pylist() == ["c"]

    typed = client.enqueue("Good?", model="own", response_format=Verdict, max_tokens=40)
    assert isinstance(typed.result(60).parsed, Verdict)
    assert job.id in [result.job_id for _, result in client.completions(after=0)]

    late = client.enqueue("Hi", model="nobody", deadline=timedelta(seconds=0.01))
    for call, kind in ((late.result, JobFailedError), (client.enqueue, InputError)):
        try:
            call()
        except kind:
            continue
        raise AssertionError(call)
    assert (late.retry(), late.cancel(), late.wait().status) == (1, 1, "cancelled")
    late.delete()


async def use_the_async_client():
    async with AsyncClient() as client:
        batch = await client.submit(["Hi"], model="own", temperature=0)
        assert [result.text async for result in batch.as_completed(60)] == ["a"]
        assert (await batch.status()).unserved_models == []


def use_the_commands():
    Path("in.csv").write_text("id,text\n7,Tasty\n")
    schema = {"type": "object", "properties": {"model": {"const": "x"}}, "required": ["model"]}
    Path("schema.json").write_text(json.dumps({**schema, "additionalProperties": False}))
    options = ["--template", "Rate: {{ text }}", "--schema", "schema.json", "--deadline", "1h"]
    batch_id = command("submit", "in.csv", "--model", "own", *options, "--temperature", "0").strip()
    command("wait", batch_id)
    assert json.loads(command("status", batch_id, "--json"))["succeeded"] == 1
    assert [w["model"] for w in json.loads(command("status", "--json"))["workers"]] == ["own"]
    command("results", batch_id, "-o", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        header, row = csv.reader(file)
    assert header[:5] == ["id", "text", "reply_text", "model", "finish_reason"]
    assert (row[3], header.index("job_id")) == ("x", 14)
    command("status", "no-such-batch", expect=2)
    celery = [BIN / "celery", "-A", "batchmill_worker.celery_app", "inspect", "-t", "2"]
    assert "'name': 'model.own'" in subprocess.check_output([*celery, "active_queues"], text=True)
    assert "batchmill.ticket" in subprocess.check_output([*celery, "registered"], text=True)
    return batch_id


def use_the_views(batch_id):
    url = os.environ["BATCHMILL_DATABASE_URL"]
    schema = "" if url.startswith("sqlite") else "batchmill."
    sql = f"""
        SELECT q.custom_id, q.prompt, r.status, r.finish_reason, b.total, b.succeeded
        FROM {schema}requests q JOIN {schema}results r ON r.job_id = q.job_id
        JOIN {schema}batch_summary b ON b.batch_id = q.batch_id WHERE b.batch_id = :id
    """
    with sqlalchemy.create_engine(url).connect() as connection:
        rows = connection.execute(sqlalchemy.text(sql), {"id": batch_id}).all()
    assert rows == [("7", "Rate: Tasty", "succeeded", "stop", 1, 1)]


if __name__ == "__main__":
    flags = ["--alias", "own", "--parallel", "2", "--context", "512", "--threads", "1"]
    settings = {"BATCHMILL_LEASE_SECONDS": "20", "BATCHMILL_CHECKPOINT_SECONDS": "0.1"}
    worker = subprocess.Popen(
        [BIN / "batchmill", "worker", "--model", "m.gguf", *flags, "--hang-seconds", "60"],
        env=os.environ | settings,
    )
    try:
        with Client() as client:
            use_the_client(client)
        asyncio.run(use_the_async_client())
        use_the_views(use_the_commands())
    finally:
        worker.terminate()
    assert worker.wait(10) == 0
