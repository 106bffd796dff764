"""What crosses the pipe between a worker and its executor process.

The worker sends a `Setup` and gets `Ready` or `Refused`. From then on it sends lists of
`Assignment` and gets a `Report` whenever jobs end, and at intervals while any are running.
"""

from dataclasses import dataclass
from pathlib import Path

from batchmill.result import Outcome

MAX_PARALLEL = 256  # llama.cpp's limit on sequences


@dataclass(frozen=True, slots=True)
class Options:
    """`None` leaves the choice to the executor."""

    parallel: int | None = None
    context: int | None = None
    kv_cache: int | None = None
    threads: int | None = None
    prefix_reuse: bool = True


@dataclass(frozen=True, slots=True)
class Setup:
    model_path: Path
    options: Options


@dataclass(frozen=True, slots=True)
class Sizes:
    parallel: int
    context: int
    """The most tokens of one job, prompt and output together."""
    kv_cache: int
    """The tokens that all jobs share."""
    threads: int


@dataclass(frozen=True, slots=True)
class Ready:
    device: str
    sizes: Sizes
    trained_context: int


@dataclass(frozen=True, slots=True)
class Refused:
    reason: str


@dataclass(frozen=True, slots=True)
class Report:
    outcomes: list[Outcome]
    generated_tokens: int
    """Since the last report."""
