"""One line of the report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    topic: str
    text: str
    level: Literal["ok", "warning", "problem"] = "ok"


def size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
