"""The time per token inside and outside llama.cpp, along one generation on a tiny model."""

import argparse
import tempfile
import time
from pathlib import Path

from batchmill import Request
from batchmill.request import Assignment
from batchmill_worker.executor import llama
from batchmill_worker.executor.process import set_up
from batchmill_worker.executor.protocol import Options, Setup
from tests.support.tiny_models import write_random_model

WINDOWS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64_000)
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(Path(folder, "m.gguf"), context=tokens + 9, layers=1, width=32)
        _, intake, engine = set_up(Setup(model, Options(parallel=1, threads=1)))
    request = Request(prompt="a", max_tokens=tokens, ignore_eos=True, stop=["never written"])
    engine.scheduler.add(intake.prepare([Assignment("job", 1, request.model_dump_json(), 0)])[0])

    inside, process = 0.0, llama.lib.llama_process

    def timed(*arguments):
        nonlocal inside
        start = time.perf_counter()
        code = process(*arguments)
        inside += time.perf_counter() - start
        return code

    llama.lib.llama_process = timed
    window = tokens // WINDOWS
    print("up to token  µs inside  µs outside")
    for _ in range(WINDOWS):
        inside, start = 0.0, time.perf_counter()
        for _ in range(window):
            engine.step()
        outside = time.perf_counter() - start - inside
        row = (engine.generated_tokens, inside / window * 1e6, outside / window * 1e6)
        print("{:>11,}{:>11.0f}{:>12.1f}".format(*row), flush=True)


if __name__ == "__main__":
    main()
