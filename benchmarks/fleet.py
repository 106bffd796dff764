"""Real Redis and PostgreSQL, with a shell and a client that are set up for them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from batchmill import Client
from tests.support.commands import Shell
from tests.support.servers import PostgresServer, RedisServer


@dataclass
class Fleet:
    shell: Shell
    client: Client
    redis: RedisServer
    postgres: PostgresServer
    database_url: str


@contextmanager
def running_fleet(database_disk: Path | None = None) -> Iterator[Fleet]:
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as redis,
        PostgresServer(fsync=True, disk=database_disk) as postgres,
        Client(url := postgres.create_database(), redis.url) as client,
    ):
        shell = Shell(Path(folder))
        shell.env |= {"BATCHMILL_DATABASE_URL": url, "BATCHMILL_BROKER_URL": redis.url}
        shell.run("db", "upgrade")
        try:
            yield Fleet(shell, client, redis, postgres, url)
        except BaseException:
            shell.close()
            raise
        shell.close(show_logs=False)
