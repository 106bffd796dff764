"""`batchmill run`, and the commands that read what it stored."""

import json
import os
import pty
import re
import signal
import subprocess
from collections import Counter

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.commands import (
    PROGRAM,
    executor_of,
    has_ended,
    parse_jsonl,
    wait_until,
    write_jsonl,
)
from tests.support.stores import query, saved_tokens
from tests.support.tiny_models import write_random_model, write_scripted_model


@pytest.fixture
def rows(shell):
    return lambda rows: write_jsonl(shell.folder / "in.jsonl", rows)


def succeeded(url):
    return query(url, "SELECT * FROM results WHERE status = 'succeeded' ORDER BY job_id")


def test_a_file_becomes_an_openai_export_a_summary_and_sql(shell, rows, sqlite_url):
    model = write_scripted_model(shell.folder / "hello.gguf", [b"Hello", b" world"])
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
    file = rows(
        [
            {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": chat},
            {
                "custom_id": "raw",
                "url": "/v1/completions",
                "body": {"prompt": "Hi", "max_tokens": 1},
            },
            {"custom_id": "long", "prompt": "x" * 200},
            {"prompt": "Hi", "stop": "wor"},
        ]
    )
    options = ["--model", model, "--temperature", 0, "--max-tokens", 9, "--context", 100]
    done = shell.run("run", file, *options, "-o", "out.jsonl", "--name", "first", expect=1)

    export = (shell.folder / "out.jsonl").read_text()
    lines = parse_jsonl(export)
    assert [line["custom_id"] for line in lines] == ["chat", "raw", "long", "4"]
    reply = ChatCompletion.model_validate(lines[0]["response"]["body"])
    assert (reply.choices[0].message.content, reply.model) == ("Hello world", "hello")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (21, 3)
    completion = Completion.model_validate(lines[1]["response"]["body"])
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == ("Hello", "length")
    assert (lines[2]["response"], lines[2]["error"]["code"]) == (None, "context_length_exceeded")

    assert done.stdout == ""
    for part in ("4: 3 succeeded, 1 failed", "44 prompt", "6 completion", "2 stop, 1 length"):
        assert part in done.stderr
    for part in ("tokens/s", "long: the prompt has 219 tokens", "out.jsonl", "batchmill.db"):
        assert part in done.stderr
    stored = succeeded(sqlite_url)
    assert [row["text"] for row in stored] == ["Hello world", "Hello", "Hello "]
    assert stored[0]["model_fingerprint"] == reply.system_fingerprint

    assert shell.run("results", "first").stdout == export
    status = json.loads(shell.run("status", stored[0]["batch_id"], "--json").stdout)
    assert (status["name"], status["done"], status["failed"]) == ("first", True, 1)
    assert "3 succeeded, 1 failed" in shell.run("status").stdout
    counted = shell.run("count", file, "--model", model)
    assert [line["prompt_tokens"] for line in parse_jsonl(counted.stdout)] == [21, 2, 219, 21]
    assert "263 prompt tokens in 4 requests" in counted.stderr


def test_any_number_of_jobs_sets_up_once(shell, rows, tiny_model):
    file = rows([{"prompt": "x" * 5000}, *({"prompt": f"job {n}"} for n in range(300))])
    log = shell.folder / "calls"
    done = shell.run("run", file, "--model", tiny_model, "--max-tokens", 3, expect=1, PROBE_LOG=log)
    assert sum(line["error"] is None for line in parse_jsonl(done.stdout)) == 300
    assert Counter(log.read_text().split()) == {
        "llama_backend_init": 1,
        "ggml_backend_dev_count": 1,
        "llama_model_load_from_file": 1,
        "llama_init_from_model": 1,
    }


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_the_same_run_again_does_only_what_is_left(shell, rows, tiny_model, sqlite_url, stop):
    file = rows({"prompt": f"job {n}", "max_tokens": [3, 400][n % 2]} for n in range(8))
    command = ["run", file, "--model", tiny_model, "--ignore-eos", "--lease-seconds", 3600]
    run = shell.start(*command, "--checkpoint-seconds", 0.1, PROBE_STEP_SECONDS=0.03)
    wait_until(lambda: len(succeeded(sqlite_url)) == 4 and saved_tokens(sqlite_url) > 40)
    executor = executor_of(run)
    run.send_signal(stop)
    assert run.wait(20) == (130 if stop == signal.SIGINT else -9)
    wait_until(lambda: has_ended(executor))
    before, saved = succeeded(sqlite_url), saved_tokens(sqlite_url)

    done = shell.run(*command)
    assert "4 jobs to do of 8" in done.stderr
    assert f"({4 * 400 - saved:,} tokens in" in done.stderr
    after = succeeded(sqlite_url)
    assert [row["completion_tokens"] for row in after] == [3, 400] * 4
    assert all(row in after for row in before)

    again = shell.run(*command, PROBE_LOG=shell.folder / "calls")
    assert again.stdout == done.stdout
    assert not (shell.folder / "calls").exists(), "a finished batch needs no model"


def test_runs_on_one_database_do_not_harm_each_other(shell, tiny_model, sqlite_url):
    for name in "ab":
        write_jsonl(shell.folder / name, ({"prompt": f"{name}{n}"} for n in range(30)))
    options = ["--model", tiny_model, "--max-tokens", 20, "--ignore-eos", "--parallel", 4]
    runs = [shell.start("run", name, *options, PROBE_STEP_SECONDS=0.02) for name in "aab"]
    assert [run.wait(90) for run in runs] == [0, 0, 0]
    rows = succeeded(sqlite_url)
    assert [row["completion_tokens"] for row in rows] == [20] * 60
    assert len({row["batch_id"] for row in rows}) == 2
    made = re.findall(r"\((\d+) tokens in", "".join(run.log.read_text() for run in runs))
    assert sum(map(int, made)) == 60 * 20


def test_a_full_disk_is_a_clear_error_and_the_store_opens_whole(
    shell, rows, tiny_model, sqlite_url
):
    file = rows({"prompt": f"job {n}"} for n in range(40))
    command = ["run", file, "--model", tiny_model, "--max-tokens", 20, "--ignore-eos"]
    run = shell.start(*command, "--parallel", 2, PROBE_STEP_SECONDS=0.02)
    before = wait_until(lambda: succeeded(sqlite_url))
    # Writes past this size fail as on a full disk, with no need to mount one.
    psutil.Process(run.pid).rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))
    assert run.wait(30) == 2
    assert re.match(r"error: database .*batchmill.db: .*disk", run.log.read_text().splitlines()[-1])
    assert query(sqlite_url, "PRAGMA integrity_check") == [{"integrity_check": "ok"}]
    assert len(parse_jsonl(shell.run(*command).stdout)) == 40
    assert all(row in succeeded(sqlite_url) for row in before)


def test_a_changed_file_model_or_option_is_a_new_batch(shell, rows, sqlite_url):
    def batches_after(*options):
        shell.run("run", "in.jsonl", "--model", "m.gguf", "--max-tokens", 2, *options)
        return len(query(sqlite_url, "SELECT DISTINCT batch_id FROM results"))

    file = rows([{"prompt": "a"}])
    write_random_model(shell.folder / "m.gguf")
    assert batches_after() == 1
    file.write_text('\ufeff{ "prompt":"a" }\r\n')
    assert batches_after("--parallel", 2, "-o", "elsewhere.jsonl") == 1
    assert batches_after("--temperature", 0.5) == 2
    assert batches_after("--kv-cache", 99) == 3
    write_random_model(shell.folder / "m.gguf", seed=1)
    assert batches_after() == 4
    rows([{"prompt": "b"}])
    assert batches_after() == 5


def test_requests_can_come_from_a_pipe(shell, tiny_model):
    options = ["--model", tiny_model, "--max-tokens", 1]
    done = shell.run("run", "/dev/stdin", *options, stdin='{"prompt": "a"}\n{"prompt": "b"}\n')
    assert len(parse_jsonl(done.stdout)) == 2


def test_a_terminal_gets_a_progress_bar_and_no_export(shell, rows, tiny_model):
    near, far = pty.openpty()
    command = [PROGRAM, "run", rows([{"prompt": "a", "max_tokens": 2}]), "--model", tiny_model]
    env = shell.env | {"TERM": "xterm"}
    subprocess.run(command, cwd=shell.folder, env=env, stdout=far, stderr=far, check=True)
    screen = os.read(near, 65536).decode()
    os.close(near)
    os.close(far)
    assert "0/1 jobs" in screen
    assert "`batchmill results batch_" in screen
    assert "chat.completion" not in screen


def test_the_speed_counts_the_tokens_that_a_grammar_forces(shell, rows, tiny_model, sqlite_url):
    patterns = ["Answer: [ab]", "all of it is forced", "[ab] and the rest"]
    file = rows([{"prompt": "Hi", "guided_regex": pattern, "n": 2} for pattern in patterns])
    done = shell.run("run", file, "--model", tiny_model, "--database-url", sqlite_url)
    stored = sum(row["completion_tokens"] for row in succeeded(sqlite_url))
    assert stored > 6
    assert f"({stored} tokens in" in done.stderr
