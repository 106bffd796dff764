"""Tell for certain that a worker's process is dead, which only its own machine can."""

import os
from functools import cache
from pathlib import Path

import psutil

_STARTED_FIELD = 19  # counted from the field after the command's name


def this_process() -> str:
    return f"{_realm()} {os.getpid()} {_started(os.getpid())}"


def is_dead(process: str) -> bool:
    """False for a process that this one has no means to see."""
    realm, _, rest = process.partition(" ")
    if realm != _realm():
        return False
    pid, started = rest.split()
    try:
        return _started(int(pid)) != started or psutil.Process(int(pid)).status() == "zombie"
    except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        return True


@cache
def _realm() -> str:
    """Processes see each other when they share a boot, a PID namespace and a user."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}/{os.getuid()}"


def _started(pid: int) -> str:
    """In ticks since boot: it tells a reused id apart, and does not move with the clock."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[_STARTED_FIELD]
