import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine

from batchmill import DatabaseError
from batchmill.store import schema, tables
from batchmill.store.database import Database
from tests.support.stores import add_batch, query


def test_head_names_the_last_migration():
    scripts = ScriptDirectory(str(Path(__file__).parents[2] / "migrations"))
    revisions = [script.revision for script in scripts.walk_revisions()]
    assert revisions == [f"{n:04}" for n in range(int(schema.HEAD), 0, -1)]


def test_the_migrations_make_the_tables_that_the_code_expects(database, database_url):
    database.check()
    options = {} if database.is_sqlite else {"options": "-c search_path=batchmill"}
    engine = create_engine(database_url, connect_args=options)
    with engine.connect() as connection:
        settings = {"version_table": tables.VERSION_TABLE, "compare_server_default": True}
        context = MigrationContext.configure(connection, opts=settings)
        assert compare_metadata(context, tables.metadata) == []
    engine.dispose()


def test_postgresql_is_never_changed_unasked(empty_postgres_url):
    with closing(Database(empty_postgres_url)) as database:
        with pytest.raises(DatabaseError, match="run `batchmill db upgrade`"):
            database.check()
        database.upgrade()
        add_batch(database, ["a"])
        database.upgrade()
    assert len(query(empty_postgres_url, "SELECT * FROM batchmill.results")) == 1
    outside = "SELECT * FROM information_schema.tables WHERE table_schema = 'public'"
    assert query(empty_postgres_url, outside) == []


def test_an_old_postgresql_schema_names_the_upgrade_command(postgres_url):
    query(postgres_url, "UPDATE batchmill_version SET version_num = '0000'")
    with pytest.raises(DatabaseError, match="run `batchmill db upgrade`"):
        query(postgres_url, "SELECT 1")


@pytest.mark.parametrize("action", ["check", "upgrade"])
def test_a_database_newer_than_the_code_is_refused(database_url, action):
    query(database_url, "UPDATE batchmill_version SET version_num = '9999'")
    with closing(Database(database_url)) as database, pytest.raises(DatabaseError, match="newer"):
        getattr(database, action)()


@pytest.mark.parametrize("fixture", ["sqlite_url", "empty_postgres_url"])
def test_processes_that_create_the_schema_at_once_take_turns(fixture, request):
    url = request.getfixturevalue(fixture)
    program = (
        "import sys, alembic.command; from batchmill.store.database import Database; "
        "print(flush=True); input(); Database(sys.argv[1]).upgrade()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", program, url], **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.flush()
    for racer in racers:
        racer.communicate()
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert query(url, "SELECT * FROM results") == []
