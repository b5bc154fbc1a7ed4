import subprocess
import sys
from uuid import uuid4

import pytest
from hypothesis import settings

from tests.support import forks

pytest_plugins = ["tests.support.lanes", "tests.support.quick"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--postgresql", action="store_true", help="keep every test's database in PostgreSQL")


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite_only: it is about the file, and is left out on PostgreSQL")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not (is_on_postgres(item) and item.get_closest_marker("sqlite_only"))]


def is_on_postgres(node):
    return node.config.getoption("postgresql") or node.path.parent.name == "on_postgres"


@pytest.fixture(autouse=True, scope="module")
def database_location(request):
    """Gives what --db takes for a database at some path, on the engine that this module runs on."""
    if is_on_postgres(request.node):
        from tests.support.engines import files_on

        with files_on(request.getfixturevalue("postgres")) as url_for:
            yield url_for
    else:
        yield str


@pytest.fixture(autouse=True)
def no_settings_of_this_machine(monkeypatch, tmp_path_factory):
    empty = tmp_path_factory.getbasetemp() / "empty.toml"
    empty.touch()
    monkeypatch.setenv("JOULEBOOK_CONFIG", str(empty))
    # Not numbered, since finding the next number reads the whole folder.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp(f"state-{uuid4()}", numbered=False)))
    monkeypatch.setenv("TZ", "UTC")
    # Slurm's clients would otherwise ask this machine's cluster, or look for one through DNS.
    monkeypatch.setenv("SLURM_CONF", str(empty))


@pytest.fixture
def joulebook(database_location, pytestconfig):
    """Runs the real command and returns the finished process."""

    def run(*words, **options):
        options.setdefault("text", not isinstance(options.get("input"), bytes))
        words = [database_location(word) if flag == "--db" else word for flag, word in zip(("", *words), words)]
        if pytestconfig.getoption("quick") and forks.can_run(words, options):
            return forks.run(list(map(str, words)), **options)
        command = [sys.executable, "-m", "joulebook", *map(str, words)]
        return subprocess.run(command, capture_output=True, check=False, **options)

    return run


@pytest.fixture(scope="session")
def postgres():
    """A server that the tests share, so none may stop it."""
    from tests.support.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.fresh_url()
    yield url
    postgres.drop(url)
