"""`batchmill status`."""

from collections.abc import Iterable, Sequence
from typing import get_args

import click

from batchmill.exports.openai_output import json_line
from batchmill.result import BatchStatus, Status
from batchmill.store.read.progress import Overview
from batchmill.terminal import printable

_WORKER_HEADINGS = ("WORKER", "HOST", "DEVICE", "MODEL", "JOBS", "TOKENS/S", "KV", "SEEN")


def describe(status: BatchStatus) -> list[tuple[str, str]]:
    """Labelled lines about one batch."""
    usage = status.usage
    lines = [
        ("batch", f"{status.id} ({status.name})" if status.name else status.id),
        ("model", ", ".join(status.models)),
        ("jobs", f"{status.total:,}: {_states(status)}"),
        (
            "tokens",
            f"{usage.prompt_tokens:,} prompt ({usage.cached_tokens:,} cached), "
            f"{usage.completion_tokens:,} completion"
            + f" ({usage.reasoning_tokens:,} reasoning)"
            * bool(usage.reasoning_tokens),
        ),
        ("finish", _listing(status.finish_reasons.items())),
    ]
    waiting = [_unserved(model, status.served_models) for model in status.unserved_models]
    return lines + [("waiting", text) for text in waiting]


def show_batch(status: BatchStatus, as_json: bool) -> None:
    if as_json:
        _print_json(status)
    else:
        _print_table(describe(status))


def show_overview(overview: Overview, as_json: bool) -> None:
    if as_json:
        _print_json(overview)
        return
    batches = [
        (b.id, b.name or "-", ", ".join(b.models), f"{b.usage.completion_tokens:,}", _states(b))
        for b in overview.batches
    ]
    workers = [
        (
            *(w.id, w.host, w.device, w.model, str(w.running), f"{w.tokens_per_second:,.0f}"),
            f"{w.kv_used / max(w.kv_size, 1):.0%}",
            f"{w.last_seen_at.astimezone():%H:%M:%S}",
        )
        for w in overview.workers
    ]
    _print_table(
        [("BATCH", "NAME", "MODEL", "TOKENS", "JOBS"), *batches] if batches else [["no batches"]]
    )
    click.echo()
    _print_table([_WORKER_HEADINGS, *workers] if workers else [["no workers"]])
    busy = {worker.model for worker in overview.workers}
    for model in sorted(overview.queued.keys() - busy):
        click.echo(printable(_unserved(model, overview.served_models)))


def _states(status: BatchStatus) -> str:
    return _listing((state, getattr(status, state)) for state in get_args(Status))


def _listing(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts if count) or "none"


def _unserved(model: str, served: list[str]) -> str:
    return f"no worker serves {model}; the models served are: {', '.join(served) or 'none'}"


def _print_json(value: object) -> None:
    click.echo(json_line(value), nl=False)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """Plain columns that are never cut or wrapped, so that an id can be copied whole."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
