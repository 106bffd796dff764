"""Watches and disturbs the real llama.cpp in executor processes that have this on PYTHONPATH.

PROBE_LOG names a file that gets a line for each call that sets something up. PROBE_STEP_SECONDS
slows every step. The executor segfaults when it is fed the token PROBE_CRASH_TOKEN.
"""

import os
import signal
import sys
import time
from pathlib import Path

SET_UP_CALLS = [
    "llama_backend_init",
    "llama_model_load_from_file",
    "llama_init_from_model",
    "llama_batch_ext_init",
]


def before(owner, name, action):
    original = getattr(owner, name)

    def wrapper(*arguments):
        action(*arguments)
        return original(*arguments)

    setattr(owner, name, wrapper)


def log(name):
    with Path(os.environ["PROBE_LOG"]).open("a") as file:
        print(name, file=file)


def crash_on_token(_batch, _slot, token):
    if token == int(os.environ["PROBE_CRASH_TOKEN"]):
        os.kill(os.getpid(), signal.SIGSEGV)


def install():
    import llama_cpp
    from llama_cpp._ggml import libggml

    if "PROBE_LOG" in os.environ:
        calls = [(llama_cpp, name) for name in SET_UP_CALLS] + [(libggml, "ggml_backend_dev_count")]
        for owner, name in calls:
            before(owner, name, lambda *_, name=name: log(name))
    if seconds := float(os.environ.get("PROBE_STEP_SECONDS", 0)):
        before(llama_cpp, "llama_process", lambda *_: time.sleep(seconds))
    if "PROBE_CRASH_TOKEN" in os.environ:
        before(llama_cpp, "llama_batch_ext_add_token", crash_on_token)


if "batchmill_worker.executor" in sys.orig_argv:
    install()
