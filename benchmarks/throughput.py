"""`batchmill run` beside a plain `llama_cpp.Llama` loop, on the same model, files and threads."""

import argparse
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from llama_cpp import Llama

from batchmill.formats.batch_input import InputFile
from batchmill_worker.executor.machine import usable_cores
from batchmill_worker.models import resolve_model
from benchmarks import workloads


class Run(NamedTuple):
    """From the first request to the last result, with the model already loaded."""

    seconds: float
    prompt_tokens: int
    completion_tokens: int


def run_batchmill(model: Path, file: Path) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "bench.db")
        command = ["run", file, "--model", model, "--database-url", f"sqlite:///{database}"]
        done = subprocess.run([sys.executable, "-m", "batchmill", *command], capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        with closing(sqlite3.connect(database)) as connection:
            row = connection.execute(
                "SELECT (julianday(max(finished_at)) - julianday(min(created_at))) * 86400,"
                " sum(prompt_tokens), sum(completion_tokens) FROM results"
            ).fetchone()
    return Run(*row)


def run_loop(model: Path, file: Path) -> Run:
    requests = []
    InputFile(file, model="any").read(lambda request, _: requests.append(request))
    threads = usable_cores()
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    with closing(Llama(str(model), n_ctx=0, n_gpu_layers=-1, verbose=False, **settings)) as llama:
        prompt_tokens = completion_tokens = 0
        start = time.perf_counter()
        for request in requests:
            fields = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "max_tokens": None}
            fields |= request.model_dump(
                exclude_none=True, exclude={"custom_id", "metadata", "ignore_eos"}
            )
            if request.ignore_eos:
                fields["logit_bias"] = {**fields.get("logit_bias", {}), llama.token_eos(): -100}
            create = llama.create_chat_completion if request.messages else llama.create_completion
            reply = create(**fields)
            prompt_tokens += reply["usage"]["prompt_tokens"]
            # `Llama` does not count the end token.
            ended = reply["choices"][0]["finish_reason"] == "stop" and not request.stop
            completion_tokens += reply["usage"]["completion_tokens"] + ended
        return Run(time.perf_counter() - start, prompt_tokens, completion_tokens)


def compare(model: Path, file: Path, repeat: int) -> None:
    runs: dict[str, list[Run]] = {"Llama loop": [], "batchmill": []}
    for _ in range(repeat):
        runs["Llama loop"].append(run_loop(model, file))
        runs["batchmill"].append(run_batchmill(model, file))
    baseline = None
    for name, its_runs in runs.items():
        run = statistics.median_low(its_runs)
        rate = run.completion_tokens / run.seconds
        baseline = baseline or rate
        print(
            f"{file.stem:<12}{name:<12}{run.seconds:>8.1f}{run.prompt_tokens:>9,}"
            f"{run.completion_tokens:>12,}{rate:>10.1f}{rate / baseline:>9.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: one file of each shape")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeat", type=int, default=1, help="report the median of this many")
    arguments = parser.parse_args()
    model = resolve_model(arguments.model).path
    print(f"{'workload':<12}{'engine':<12} seconds   prompt  completion  tokens/s  speed-up")
    with tempfile.TemporaryDirectory() as folder:
        files = arguments.files or [workloads.write(s, Path(folder)) for s in workloads.SHAPES]
        for file in files:
            compare(model, file, arguments.repeat)


if __name__ == "__main__":
    main()
