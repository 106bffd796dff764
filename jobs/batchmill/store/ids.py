"""Ids, made by the producer. They sort by age, and a batch's job ids in input order."""

import secrets
import time


def _unique() -> str:
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(3)}"


def new_batch_id() -> str:
    return f"batch_{_unique()}"


def new_job_id() -> str:
    return f"job_{_unique()}"


def job_id_in_batch(batch_id: str, position: int) -> str:
    return f"job_{batch_id.removeprefix('batch_')}_{position:09d}"


def job_id_range(batch_id: str) -> tuple[str, str]:
    """Bounds, both exclusive, that enclose exactly this batch's jobs."""
    prefix = job_id_in_batch(batch_id, 0).rstrip("0")
    return prefix, prefix + "~"
