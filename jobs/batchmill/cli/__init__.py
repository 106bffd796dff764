"""The `batchmill` command. Progress and logs go to stderr, data to stdout."""

from batchmill.cli.commands import cli


def main() -> None:
    cli(prog_name="batchmill")
