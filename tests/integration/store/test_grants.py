"""PostgreSQL roles: an error names the grants that it needs, and those are enough."""

import re
import secrets
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import make_url

from batchmill import Client, DatabaseError
from batchmill.store.db.database import Database
from batchmill.store.queue import claims, leases, outcomes
from tests.support.stores import add_batch, checkpoint, query, success, worker

MANUAL = Path(__file__).parents[3] / "docs" / "sql.md"


@pytest.fixture
def role(postgres_url):
    """Its name needs quotes."""
    name = f'A"na {secrets.token_hex(3)}'
    quoted = '"' + name.replace('"', '""') + '"'
    query(postgres_url, f"CREATE ROLE {quoted} LOGIN PASSWORD 'pw'")
    url = make_url(postgres_url).set(username=name, password="pw")
    return quoted, url.render_as_string(hide_password=False)


def follow_advice(owner_url, action):
    with pytest.raises(DatabaseError, match="permission denied") as raised:
        action()
    query(owner_url, str(raised.value).partition("run: ")[2])


def test_a_reader_of_the_views_is_told_the_grant_and_then_reads_all(postgres_url, role, broker_url):
    name, url = role
    query(postgres_url, f"GRANT USAGE ON SCHEMA batchmill TO {name}")
    query(postgres_url, f"GRANT SELECT ON results, requests, batch_summary TO {name}")
    with closing(Database(postgres_url)) as owner:
        batch_id = add_batch(owner, ["x"] * 2, deadline=timedelta(hours=1))
        outcomes.record(owner, [success(*claims.claim(owner, worker(), 1))])
    query(postgres_url, "UPDATE jobs SET deadline = '2001-01-01'")
    with Client(url, broker_url) as reader:
        follow_advice(postgres_url, lambda: reader.batch(batch_id))
        batch = reader.batch(batch_id)
        assert (batch.status().queued, batch.to_arrow()["text"].to_pylist()) == (1, ["ok"])
        assert next(batch.as_completed(0)).text == "ok"
        with pytest.raises(DatabaseError, match="GRANT SELECT, INSERT, UPDATE, DELETE"):
            batch.cancel()


def test_a_producer_with_no_grant_is_told_all_of_them_at_once(postgres_url, role, broker_url):
    with Client(role[1], broker_url) as producer:
        follow_advice(postgres_url, lambda: producer.submit(["x"], model="m"))
        batch = producer.submit(["x"], model="m")
        assert (batch.cancel(), batch.retry(model="other")) == (1, 1)
        batch.delete()


def test_the_documented_grants_are_enough_for_each_role(postgres_url, broker_url):
    suffix = secrets.token_hex(3)
    (grants,) = re.findall(r"```sql\n(GRANT .*?)```", MANUAL.read_text(), re.DOTALL)
    urls = {}
    for name in ("reader", "producer", "worker"):
        grants = re.sub(rf"\b{name}\b", name + suffix, grants)
        query(postgres_url, f"CREATE ROLE {name}{suffix} LOGIN PASSWORD 'pw'")
        url = make_url(postgres_url).set(username=name + suffix, password="pw")
        urls[name] = url.render_as_string(hide_password=False)
    query(postgres_url, grants)
    with Client(urls["producer"], broker_url) as producer:
        batch_id = producer.submit(["x"], model="m").id
    with closing(Database(urls["worker"])) as database:
        (lost,) = claims.claim(database, worker("lost", lease_seconds=-1), 1)
        outcomes.record(database, checkpoints=[checkpoint(lost, 0, "o")])
        leases.revoke(database)
        outcomes.record(database, [success(*claims.claim(database, worker(), 1))])
    with Client(urls["reader"], broker_url) as reader:
        assert reader.batch(batch_id).wait(0).succeeded == 1
