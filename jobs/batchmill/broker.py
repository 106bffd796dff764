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
from redis.retry import Retry

from batchmill.errors import BrokerError, InputError

WAKE_UP_TASK = "batchmill.ticket"
# The topic whose messages list all the jobs that have ended.
EVERY_JOB = "ended"
_KEY_PREFIX = "batchmill:"
_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}
_TIMEOUT_SECONDS = 2
# How often a waiting client asks SQL when Redis has announced nothing.
POLL_SECONDS = 1.0
_MIN_WAKE_SECONDS = 0.02


def queue_name(model: str) -> str:
    return f"model.{model}"


class Broker:
    """Opens no connection until it is used."""

    def __init__(self, url: str) -> None:
        self.location = _location(url)
        """Where Redis is, with no password."""
        self._redis = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            # One more try replaces a connection that a restart of Redis has left dead.
            retry=Retry(NoBackoff(), 1),
        )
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

    def announce(self, topics: Collection[str]) -> None:
        """Wake whoever listens for these batch or job ids."""
        with self._reporting(), self._redis.pipeline(transaction=False) as pipeline:
            for topic in topics:
                pipeline.publish(_KEY_PREFIX + topic, b"")
            pipeline.publish(_KEY_PREFIX + EVERY_JOB, " ".join(topics))
            pipeline.execute()

    @contextmanager
    def listen(self, topic: str) -> Iterator["Listener"]:
        listener = Listener(self._redis, _KEY_PREFIX + topic)
        try:
            yield listener
        finally:
            listener.close()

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
    """Sleeps between two looks at SQL, and wakes early on an announcement. Works without Redis."""

    def __init__(self, client: redis.Redis, channel: str) -> None:
        self._subscription = client.pubsub()
        self._channel = channel

    def wait(self, at_most: float) -> set[str] | None:
        """The ids that were announced; `None` on subscribing, when any may have been missed."""
        seconds = min(at_most, POLL_SECONDS)
        start = time.monotonic()
        pause = seconds
        heard: list[dict[str, Any]] = []
        with suppress(redis.RedisError):
            if not self._subscription.subscribed:
                # The confirmation wakes the caller, who then sees what came before it.
                self._subscription.subscribe(self._channel)
            while message := self._subscription.get_message(timeout=0 if heard else seconds):
                heard.append(message)
            pause = min(seconds, _MIN_WAKE_SECONDS)
        time.sleep(max(0, start + pause - time.monotonic()))
        if any(message["type"] != "message" for message in heard):
            return None
        return {topic for message in heard for topic in message["data"].decode().split()}

    def close(self) -> None:
        self._subscription.close()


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
