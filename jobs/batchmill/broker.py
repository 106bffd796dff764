"""Celery and Redis, as producers and workers share them.

SQL is the record, and nothing here is needed to keep a job. A wake-up message tells one worker to
claim some of a model's waiting jobs. It carries nothing, so Redis stays small and a lost or
repeated one does no harm.
"""

import ssl
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qs, urlsplit

import redis
from celery import Celery
from kombu.exceptions import KombuError
from redis.backoff import NoBackoff
from redis.client import PubSub
from redis.retry import Retry

from batchmill.errors import BrokerError, InputError

WAKE_UP_TASK = "batchmill.ticket"
_KEY_PREFIX = "batchmill:"
# Each message on it lists jobs that have ended, and their batches.
_ENDED_CHANNEL = _KEY_PREFIX + "ended"
_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}
_TIMEOUT_SECONDS = 2
_SHORTEST_LISTEN_SECONDS, _LONGEST_LISTEN_SECONDS = 0.02, 1.0


def queue_name(model: str) -> str:
    return f"model.{model}"


class Broker:
    """Opens no connection until it is used."""

    def __init__(self, url: str) -> None:
        self.location = _location(url)
        """Where Redis is, with no password."""
        self._url = url
        self._redis = _redis_client(url)
        self.app = _celery_app(url)

    def check(self) -> None:
        with self._reporting():
            self._redis.ping()

    def send_wake_up(self, model: str) -> None:
        """Make sure that a wake-up message for `model` is out. One that still waits will do."""
        queue = queue_name(model)
        with self._reporting():
            if not self._redis.llen(_KEY_PREFIX + queue):
                self.app.send_task(
                    WAKE_UP_TASK, queue=queue, ignore_result=True, add_to_parent=False
                )

    def announce(self, ids: Collection[str]) -> None:
        """Wake the clients that wait for these jobs or batches."""
        with self._reporting():
            self._redis.publish(_ENDED_CHANNEL, " ".join(ids))

    @contextmanager
    def listen(self) -> Iterator["Listener"]:
        # It has its own connection, so that `close` cannot take it from a thread that reads it.
        with _redis_client(self._url) as client, client.pubsub() as subscription:
            yield Listener(subscription)

    def close(self) -> None:
        self.app.close()
        self._redis.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, KombuError) as error:
            raise BrokerError(f"Redis at {self.location}: {str(error).rstrip('.')}") from error


class Listener:
    """Hears announcements. Without Redis it hears none, and keeps trying."""

    def __init__(self, subscription: PubSub) -> None:
        self._subscription = subscription

    def wait(self) -> set[str] | None:
        """The ids announced within a second; `None` on subscribing, when any may be missed."""
        start = time.monotonic()
        seconds = pause = _LONGEST_LISTEN_SECONDS
        heard: list[dict[str, Any]] = []
        with suppress(redis.RedisError):
            if not self._subscription.subscribed:
                self._subscription.subscribe(_ENDED_CHANNEL)
            while message := self._subscription.get_message(timeout=0 if heard else seconds):
                heard.append(message)
            pause = _SHORTEST_LISTEN_SECONDS
        time.sleep(max(0, start + pause - time.monotonic()))
        if any(message["type"] != "message" for message in heard):
            return None
        return {ended for message in heard for ended in message["data"].decode().split()}


def _redis_client(url: str) -> redis.Redis:
    return redis.Redis.from_url(
        url,
        socket_timeout=_TIMEOUT_SECONDS,
        socket_connect_timeout=_TIMEOUT_SECONDS,
        # One more try replaces a connection that a restart of Redis has left dead.
        retry=Retry(NoBackoff(), 1),
    )


def _location(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        # An `@` after the host is the rest of a password, which must not be shown.
        whole = "@" not in parts.path + parts.query + parts.fragment
        numbered = parts.path in ("", "/") or parts.path[1:].isdecimal()
        known = parse_qs(parts.query).keys() <= (
            _TLS_OPTIONS if parts.scheme == "rediss" else set()
        )
        if parts.scheme in ("redis", "rediss") and parts.hostname and whole and numbered and known:
            return f"{parts.hostname}:{parts.port or 6379}"
    raise InputError(
        "the broker URL must be redis://:PASSWORD@HOST:PORT/NUMBER or rediss://…, "
        "with any of @ : / ? # % in the password percent-encoded; "
        f"only rediss takes options: {', '.join(sorted(_TLS_OPTIONS))}"
    )


class _GuestCelery(Celery):
    """Deaf to the host program's `CELERY_BROKER_*` variables, which would beat any setting."""

    url: str

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(self.url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self.url, **options)


def _celery_app(url: str) -> Celery:
    """A guest in programs that have their own: never the current app, and under its own keys."""
    app = _GuestCelery("batchmill", set_as_current=False, fixups=[], backend="disabled")
    app.url = url = url.replace(";", "%3B")  # Celery would split it into fail-over URLs
    # Without a source of its own, it would read the module that CELERY_CONFIG_MODULE names.
    app.config_from_object({"broker_url": url}, force=True)
    options: dict[str, Any] = {
        "global_keyprefix": _KEY_PREFIX,
        # Messages are acknowledged on receipt, and work is recovered through SQL leases.
        "ack_emulation": False,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        "max_retries": 0,
    }
    app.conf.update(
        broker_transport_options=options,
        # Left to itself, Celery would not check the certificate.
        broker_use_ssl=url.startswith("rediss") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
    )
    return app
