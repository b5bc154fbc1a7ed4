import csv
import io
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import date

import pandas
import pyarrow.parquet
import pytest

import joulebook
from joulebook.books.books import Books
from joulebook.cli.main import main
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.store import summaries
from joulebook.store.database import Database
from tests.support.watcher import Watcher

LISTING, CONFIG = "examples/jobs.txt", "examples/config.toml"
FORMULA = '=HYPERLINK("x")'


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "books.db"
    assert main(["import", LISTING, "--db", str(path), "--config", CONFIG]) == 0
    with Database(path) as database:
        books = Books(database, load_settings(CONFIG))
        books.put_jobs([Job(id="007", user="eve", name=FORMULA, state="PENDING", submit_s=1e9)])
        books.catch_up()
    return str(path)


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        assert main([*map(str, words), "--config", CONFIG]) == status
        return capsys.readouterr()

    return command


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("filters", [(), ("--user", "eve"), ("--name", "*a*"), ("--user", "nobody")])
def test_csv_has_the_rows_of_the_report_however_small_the_batches(db, run, monkeypatch, filters):
    monkeypatch.setattr(summaries, "BATCH_JOBS", 1)
    exported = run("export", "--db", db, *filters).out.splitlines()
    reported = run("report", "--db", db, "--format", "csv", *filters).out.splitlines()
    assert exported[0] == reported[0] and sorted(exported) == sorted(reported)


def test_parquet_and_sqlite_hold_the_same_values_with_types(db, run, tmp_path):
    rows = list(csv.DictReader(io.StringIO(run("export", "--db", db).out)))
    for name in ("jobs.parquet", "jobs.sqlite", "jobs.sqlite"):
        run("export", "--db", db, "-o", tmp_path / name)
    table = pyarrow.parquet.read_table(tmp_path / "jobs.parquet")
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as connection:
        connection.row_factory = sqlite3.Row
        flat = [dict(row) for row in connection.execute("SELECT * FROM jobs")]
    assert table.column_names == list(rows[0]) == list(flat[0])
    assert [str(table[name].type) for name in ("id", "nodes", "energy_j")] == ["string", "int64", "double"]
    for text, typed, stored in zip(rows, table.to_pylist(), flat, strict=True):
        for name in ("start", "end", "submit"):
            typed[name] = typed[name] and f"{typed[name]:%Y-%m-%dT%H:%M:%SZ}"
        assert typed == stored
        if stored["id"] == "007":
            assert (text["name"], stored["name"], stored["start"]) == ("'" + FORMULA, FORMULA, None)
        else:
            assert stored["energy_j"] == (float(text["energy_j"]) if text["energy_j"] else None)
            assert stored["findings"] == text["findings"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["jobs.parquet", "jobs.sqlite"]


def test_an_export_destroys_nothing(db, run, tmp_path):
    assert "overwrite an input" in run("export", "--db", db, "-o", db, status=2).err
    Database(tmp_path / "other.db").close()
    for form in ("sqlite", "parquet", "csv"):
        refused = run("export", "--db", db, "--format", form, "-o", tmp_path / "other.db", status=2)
        assert "is a database" in refused.err
    assert "-o" in run("export", "--db", db, "--format", "parquet", status=2).err
    (kept := tmp_path / "kept.parquet").write_text("earlier")
    run("export", "--db", tmp_path / "missing.db", "-o", kept, status=1)
    assert kept.read_text() == "earlier"


def test_a_watcher_gives_what_its_database_does_and_only_what_the_token_may_see(db, run, tmp_path):
    with Watcher(tmp_path, '[manager]\nkind = "none"\n', db=db) as watcher:
        remote = joulebook.read_jobs(watcher=watcher.url, token_file=watcher.token_file(), config=CONFIG)
        own = run("export", *watcher.flags("user", user="eve")).out
    local = joulebook.read_jobs(db=db, config=CONFIG)
    assert remote.groupby("id").energy_j.sum().equals(local.groupby("id").energy_j.sum())
    assert [row["id"] for row in csv.DictReader(io.StringIO(own))] == ["007"]


def test_the_api_reads_files_and_databases_alike(db):
    stored = joulebook.read_jobs(db=db, config=CONFIG, since=date(2020, 1, 1))
    listed = joulebook.read_jobs(LISTING, config=CONFIG)
    assert len(listed) == 31 and stored.energy_j.sum() == pytest.approx(listed.energy_j.sum())
    assert listed.nodes.dtype == "Int64" and str(listed.start.dt.tz) == "UTC"
    assert pandas.isna(joulebook.read_jobs(db=db, user="eve").nodes).all()
    assert list(joulebook.read_jobs(db=db, user="nobody").columns) == list(listed.columns)
    with pytest.raises(joulebook.JoulebookError, match="only one"):
        joulebook.read_jobs(LISTING, db=db)


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import joulebook; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["joulebook"]


def test_the_api_needs_no_part_of_the_command_line():
    code = "import sys, joulebook.api; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "joulebook.client.jobs" in loaded and not {"argparse", "joulebook.cli"}.intersection(loaded)


def test_the_api_filters_by_cluster(tmp_path):
    rows = [f"1|{cluster}|COMPLETED|01:00:00|4" for cluster in ("north", "south")]
    (listing := tmp_path / "jobs.txt").write_text("\n".join(["JobID|Cluster|State|Elapsed|AllocCPUS", *rows]) + "\n")
    assert list(joulebook.read_jobs(listing, config=CONFIG, cluster="south").cluster) == ["south"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["db", "file", "watcher"])
def test_two_periods_that_meet_add_up_though_a_job_crosses_their_edge(db, run, tmp_path, source):
    whole = joulebook.read_jobs(LISTING, config=CONFIG)
    longest = whole.loc[whole.energy_j.idxmax()]
    edge = (longest.start + (longest.end - longest.start) / 3).isoformat()
    files, places = ([LISTING], {}) if source == "file" else ([], {"db": db})
    with ExitStack() as stack:
        if source == "watcher":
            watcher = stack.enter_context(Watcher(tmp_path, '[manager]\nkind = "none"\n', db=db))
            places = {"watcher": watcher.url, "token_file": watcher.token_file()}
        parts = [joulebook.read_jobs(*files, config=CONFIG, **places, **{side: edge}) for side in ("until", "since")]
    both = pandas.concat(parts)
    assert both.energy_j.sum() > whole.energy_j.sum() + longest.energy_j / 2
    for figure in ("energy_j", "co2e_g"):
        assert both[f"period_{figure}"].sum() == pytest.approx(whole[figure].sum())
    if source == "db":
        exported = run("export", "--db", db, "--since", edge).out.splitlines()
        assert sorted(exported) == sorted(
            run("report", "--db", db, "--format", "csv", "--since", edge).out.splitlines()
        )
        run("export", "--db", db, "--since", edge, "-o", tmp_path / "late.sqlite")
        with closing(sqlite3.connect(tmp_path / "late.sqlite")) as connection:
            (late_j,) = connection.execute("SELECT sum(period_energy_j) FROM jobs").fetchone()
        assert late_j == pytest.approx(parts[1].period_energy_j.sum())
