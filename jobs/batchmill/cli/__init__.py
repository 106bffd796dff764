"""The `batchmill` command. Progress and logs go to stderr, data to stdout."""

import atexit
import gc

from batchmill.cli.commands import cli


def main() -> None:
    # What imports make is not garbage, and rows pass in pages of thousands. Looking through
    # either at Python's usual pace slows the start, the work and the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    cli(prog_name="batchmill")
