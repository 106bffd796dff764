"""Real, throwaway Redis and PostgreSQL servers on loopback, for tests and benchmarks.

Run as a module, this prints the Debian packages of the servers it cannot find.
"""

import os
import pwd
import secrets
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

import psycopg
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 60
# The Makefile unpacks each missing server here, in a folder named after its package.
UNPACKED = Path(__file__).resolve().parents[2] / ".cache" / "debian"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class _Server(ABC):
    package: str
    program_pattern: str
    stop_signal: signal.Signals

    def __init__(self) -> None:
        program = self.find_program()
        if program is None:
            raise FileNotFoundError(
                f"{self.package} is not installed. Run `make test`, which fetches it on Debian, "
                "or install it with your system's package manager."
            )
        self.port = free_port()
        self._program = program
        self._tree = UNPACKED / self.package
        self._account: pwd.struct_passwd | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def find_program(cls) -> Path | None:
        for root in (Path("/"), UNPACKED / cls.package):
            if found := sorted(root.glob(cls.program_pattern)):
                return found[-1]
        on_path = shutil.which(Path(cls.program_pattern).name)
        return Path(on_path) if on_path else None

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix=f"batchmill-{self.package}-", dir=self._temp()))
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    def start(self) -> None:
        """Start the server, unless it is running, and wait until it answers."""
        if self._process is None or self._process.poll() is not None:
            self._process = self._spawn(self._command())
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise self._failure(f"did not start on port {self.port}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Drop every client and wait until the server has exited."""
        if self._process is None:
            return
        self._process.send_signal(self.stop_signal)
        try:
            self._process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process = None

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _command(self) -> list[str | Path]: ...

    @abstractmethod
    def _answers(self) -> bool: ...

    def _temp(self) -> Path:
        temp = Path(tempfile.gettempdir())
        return Path("/tmp") if self._account and not _open_to_all(temp) else temp

    def _spawn(self, command: list[str | Path]) -> subprocess.Popen[bytes]:
        # A bare environment, so that the caller's PG* and locale variables change nothing.
        env = {"PATH": os.defpath, "LC_ALL": "C"}
        if self._program.is_relative_to(self._tree):
            libraries = [*self._tree.glob("usr/lib/*-linux-*"), *self._tree.glob("lib/*-linux-*")]
            env["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
        ids: dict[str, Any] = {}
        if self._account:
            ids = {"user": self._account.pw_uid, "group": self._account.pw_gid, "extra_groups": []}
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self._folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **ids,
            )

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def _failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"{self.package} {what}. Its log ends:\n{self.log()[-2000:]}")


class RedisServer(_Server):
    """A Redis that needs a password and comes back empty after `stop()` and `start()`."""

    package = "redis-server"
    program_pattern = "usr/bin/redis-server"
    stop_signal = signal.SIGTERM

    def __init__(self) -> None:
        super().__init__()
        self._password = secrets.token_hex(16)
        self.url = f"redis://:{self._password}@{HOST}:{self.port}/0"

    def _prepare(self) -> None:
        (self._folder / "redis.conf").write_text(
            f'bind {HOST}\nport {self.port}\nrequirepass {self._password}\nsave ""\nappendonly no\n'
        )

    def _command(self) -> list[str | Path]:
        return [self._program, self._folder / "redis.conf"]

    def _answers(self) -> bool:
        try:
            with redis.from_url(self.url, socket_timeout=2, retry=Retry(NoBackoff(), 0)) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False


class PostgresServer(_Server):
    """A PostgreSQL that needs a password and keeps its data over `stop()` and `start()`."""

    package = "postgresql"
    program_pattern = "usr/lib/postgresql/*/bin/postgres"
    # SIGTERM would wait for the clients to leave.
    stop_signal = signal.SIGINT

    def __init__(self, *, fsync: bool = False, disk: Path | None = None) -> None:
        super().__init__()
        self._data = disk / "data" if disk else Path("data")
        self._fsync = fsync
        # % and @ break code that handles a URL as plain text.
        self._password = f"p%ss@{secrets.token_hex(16)}"
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self._account = pwd.getpwnam("nobody")

    def create_database(self) -> str:
        """Create an empty UTF-8 database and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self._execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def drop_database(self, url: str) -> None:
        """Free a database's disk space, about 7 MB when empty, before the server's end."""
        self._execute(f"DROP DATABASE {urlsplit(url).path[1:]} WITH (FORCE)")

    def _url(self, name: str) -> str:
        return f"postgresql://batchmill:{quote(self._password, safe='')}@{HOST}:{self.port}/{name}"

    def _execute(self, statement: str) -> None:
        with psycopg.connect(self._url("postgres"), autocommit=True, connect_timeout=10) as admin:
            admin.execute(statement)

    def _prepare(self) -> None:
        password_file = self._folder / "password"
        password_file.write_text(self._password)
        if self._account:
            for path in (self._folder, password_file):
                os.chown(path, self._account.pw_uid, self._account.pw_gid)
            if self._program.is_relative_to(self._tree) and not _open_to_all(self._program):
                self._copy_programs()
        initdb = self._spawn(
            [
                self._program.with_name("initdb"),
                f"--pgdata={self._data}",
                "--username=batchmill",
                f"--pwfile={password_file}",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C",
                "--no-sync",
            ]
        )
        if initdb.wait() != 0:
            raise self._failure("could not create its data folder")

    def _copy_programs(self) -> None:
        """Run from a copy, for a checkout that the server's account cannot enter."""
        copy = self._folder / "programs"
        # Most of the tree's size is the JIT compiler, which is off, and Debian's Perl wrappers.
        unused = shutil.ignore_patterns("*LLVM*", "*llvm*", "libz3*", "bitcode", "*perl*", "locale")
        shutil.copytree(self._tree, copy, symlinks=True, ignore=unused)
        self._program = copy / self._program.relative_to(self._tree)
        self._tree = copy

    def _command(self) -> list[str | Path]:
        return [
            self._program,
            "-D",
            self._data,
            f"--listen_addresses={HOST}",
            f"--port={self.port}",
            "--unix_socket_directories=",
            "--max_connections=200",
            "--jit=off",
            f"--fsync={'on' if self._fsync else 'off'}",
        ]

    def _answers(self) -> bool:
        try:
            self._execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True


def _open_to_all(path: Path) -> bool:
    return all(part.stat().st_mode & stat.S_IXOTH for part in (path, *path.parents))


if __name__ == "__main__":
    for server in (RedisServer, PostgresServer):
        if server.find_program() is None:
            print(server.package)
