import json
import logging
import subprocess
import sys
from itertools import permutations

import pytest
from pytest import approx

from joulebook.cli.main import main
from joulebook.core.zones import utc_text
from joulebook.io.recording import RecordingWriter
from tests.managers.slurm.test_real_dumps import FOX, HABROK
from tests.support import small_site
from tests.support.needs import PROJECT, server, shared
from tests.support.simulated_node import START_S

HEADER = "JobID|JobName|User|State|Submit|Start|End|Elapsed|AllocCPUS|NodeList|TotalCPU"
DAYS = ["--since", "2020-01-01", "--until", "2030-01-01"]


def row(job_id, start_s=0, elapsed_s=1800, *, state="COMPLETED", name="a", busy_s=0, cpus=2):
    start, end = (utc_text(START_S + at) for at in (start_s, start_s + elapsed_s))
    end = "Unknown" if state == "RUNNING" else end
    return f"{job_id}|{name}|ana|{state}|{start}|{start}|{end}|{elapsed_s // 60}:00|{cpus}|n1|{busy_s // 60}:00.001"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs joulebook in this process, in a folder with the small site's settings."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text(small_site.TOML)
    monkeypatch.setenv("JOULEBOOK_CONFIG", "config.toml")

    def run(*words, status=0):
        with monkeypatch.context() as patch:
            patch.setattr(logging.getLogger("joulebook"), "handlers", [])  # main's own would outlive the capture.
            found = main(list(map(str, words)))
        run.out, run.err = capsys.readouterr()
        assert found == status, run.err
        return json.loads(run.out) if words[-1] == "json" else run.out

    return run


def listing(name, *rows):
    with open(name, "w", errors="surrogateescape") as stream:
        print(HEADER, *rows, sep="\n", file=stream)
    return name


def recording():
    with RecordingWriter("n1.rec") as writer:
        for block in small_site.blocks():
            writer.write(block)
    return "n1.rec"


def jobs(command, *source):
    found = command("report", *source, "--format", "json")["jobs"]
    return sorted(found, key=lambda job: (job["id"], job["start"] or "", job["end"] or "", job["attempt"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("lab/slurm/captures/sacct-D.json", None),
        ("lab/slurm/captures/sacct-running.psv", None),
        ("lab/slurm/captures/sacct-default.txt", None),
        ("data/sacct/meta-gcm/sample-sacct-output-invalid-utf8.txt", None),
        ("data/sacct/nrel-eagle/sample_eagle_data.csv.gz", None),
        ("data/sacct/sonar-fox/sacct_2025-09.txt", FOX),
        ("data/sacct/groningen-habrok/sacct.txt", HABROK),
    ],
    ids=lambda value: (value or "")[-24:],
)
def test_a_real_dump_reports_alike_from_the_database_however_often_it_is_imported(name, columns, command):
    source = [shared(name), *(["--columns", columns] if columns else [])]
    command("import", *source, "--db", "a.db")
    assert "(0 new or changed)" in command("import", *source, "--db", "a.db")
    assert jobs(command, "--db", "a.db") == jobs(command, *source) != []


def test_odd_names_reused_ids_and_records_without_times_are_kept(command):
    rows = [row(1, name="a\0b"), row(2, name="a\udcffb"), row(2, 9_000_000), "3|c|ana|FAILED||||10:00|2||"]
    command("import", listing("a.txt", *rows), "--db", "a.db")
    assert len(found := jobs(command, "--db", "a.db")) == 4 and found == jobs(command, "a.txt")


@pytest.mark.slow
def test_overlapping_files_give_one_result_in_any_order(command):
    files = [
        listing("a.txt", row(1), row(2, 1800, 600, state="RUNNING")),
        listing("b.txt", row(2, 1800, 1200, state="REQUEUED"), row(3, 90_000)),
        listing("c.txt", row(2, 4000), row(3, 90_000)),
    ]
    summaries = set()
    for number, order in enumerate(permutations(files)):
        summaries.add([command("import", name, "--db", f"{number}.db") for name in order][-1].partition("\n")[2])
        assert jobs(command, "--db", f"{number}.db") == jobs(command, *files)
    assert len(summaries) == 1


@pytest.mark.slow
def test_samples_replace_the_model_and_count_once(command):
    command("import", listing("a.txt", row(1, busy_s=3600), row(2)), "--db", "a.db")
    assert {job["energy_basis"] for job in jobs(command, "--db", "a.db")} == {"modelled"}
    for name in [recording()] * 2:
        assert "181 samples" in command("import", name, "--db", "a.db")
        found_j = {job["id"]: job["energy_j"] for job in jobs(command, "--db", "a.db")}
        assert found_j == approx(small_site.ENERGIES_J, abs=1)
    audit = command("audit", "--db", "a.db", "--format", "json")
    assert (audit["balanced"], audit["metered_j"]) == (True, 720_000)
    assert command("audit", "--db", "a.db", "--since", utc_text(START_S + 900), "--format", "json")["jobs_j"] == 360_000


def test_back_filled_time_shows_its_modelled_idle_energy(command):
    # Of two hours at 100 W, two sleepers paid 50 W for half an hour each.
    figures = "jobs 50.0 Wh, modelled idle 150 Wh"
    assert figures in command("import", listing("a.txt", row(1), row(2, 5400)), "--db", "a.db")
    assert figures in command("report", "--db", "a.db", "--format", "json")["scope"]
    # The first half of that time has one of the sleepers.
    half = command("report", "--db", "a.db", "--until", utc_text(START_S + 3600), "--format", "json")
    assert "jobs 25.0 Wh, modelled idle 75 Wh" in half["scope"]
    assert "modelled idle" not in command("report", "--db", "a.db", "--user", "ana")


def test_rows_that_cannot_be_read_or_stored_are_named_and_the_rest_is_kept(command):
    since_1970 = "2|a|ana|COMPLETED||1970-01-02T00:00:00|2026-01-01T00:00:00|10:00|2|n1|"
    listing("a.txt", row(1), "nonsense", since_1970, row(3, elapsed_s=50_000_000, cpus=90_000_000))
    assert "Skipped 3 rows" in command("import", "a.txt", "--db", "a.db", "--strict", status=1)
    assert "line 3" in command.err and "job 2 ran for over 2 years" in command.err and "job 3 held" in command.err
    assert [job["id"] for job in jobs(command, "--db", "a.db")] == ["1"]


def test_the_settings_name_the_database_and_the_cluster(command, tmp_path):
    (tmp_path / "config.toml").write_text('[store]\ndb = "site.db"\n[site]\ncluster = "lab"\n')
    command("import", listing("a.txt", row(1)))
    assert [job["cluster"] for job in jobs(command)] == ["lab"]
    assert [job["cluster"] for job in jobs(command, "a.txt")] == [None]
    command("report", "a.txt", "--db", "site.db", status=2)
    command("report", "-o", "site.db", status=2)
    command("report", "--db", "typo.db", status=1)
    command("import", "absent.txt", "--db", "typo.db", status=1)
    assert not (tmp_path / "typo.db").exists()


@pytest.mark.slow
def test_recompute_applies_new_settings_and_says_what_changed_in_its_days(command, tmp_path):
    command("import", listing("a.txt", row(1, busy_s=3600), row(2), row(3, 200_000)), recording(), "--db", "a.db")
    (tmp_path / "config.toml").write_text(small_site.TOML.replace("pue = 1.5", "pue = 2"))
    day = ["--since", utc_text(START_S), "--until", utc_text(START_S + 1)]
    changes = command("recompute", "--db", "a.db", *day, "--keep-charges", "--format", "json")["changes"]
    assert {"holder": "jobs", "figure": "co2e_g", "before": approx(60), "after": approx(80)} in changes
    assert [job["facility_energy_j"] / job["energy_j"] for job in jobs(command, "--db", "a.db")] == approx([2, 2, 2])

    (tmp_path / "config.toml").write_text(small_site.TOML.replace("idle_watts = 100", "idle_watts = 200"))
    assert "energy, kWh" in command("recompute", "--db", "a.db", *DAYS)
    assert [job["energy_j"] for job in jobs(command, "--db", "a.db")] == approx([540_000, 180_000, 180_000])
    command("recompute", "--db", "a.db", "--since", "2001-01-01", "--until", "2002-01-01", status=1)


def test_two_imports_beside_a_watcher_store_each_job_once(command):
    server("a watcher")
    example, python = PROJECT / "examples" / "jobs.txt", [sys.executable, "-m", "joulebook"]
    serving = [*python, "serve", "--listen", "127.0.0.1:0", "--db", "a.db"]
    with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert any("listening on" in line for line in watcher.stderr)
            imports = [subprocess.Popen([*python, "import", example, "--db", "a.db"]) for _ in range(2)]
            assert [process.wait() for process in imports] == [0, 0]
            command("backup", "copy.db", "--db", "a.db")
        finally:
            watcher.terminate()
    assert jobs(command, "--db", "a.db") == jobs(command, "--db", "copy.db") == jobs(command, example)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("words", "status"),
    [("report a.txt", 0), ("audit n1.rec", 0), ("import a.txt", 1), ("completion bash", 0), ("feedback --savings", 1)],
)
def test_only_a_database_needs_the_servers_libraries(words, status, command):
    listing("a.txt", row(1))
    recording()
    code = "import sys; sys.modules.update(sqlalchemy=None, numpy=None); import joulebook.cli.main as m; exit(m.main())"
    done = subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True, text=True, check=False)
    assert (done.returncode, "[server]" in done.stderr) == (status, bool(status)), done.stderr


def test_a_listing_in_another_zone_is_refused_before_its_jobs_count_twice(command):
    command("import", listing("right.txt", row(1), row(2), row(3)), "--db", "a.db")
    command("import", listing("shifted.txt", row(1, -3600), row(2, -3600), row(4)), "--db", "a.db", status=1)
    assert "1 h later" in command.err and "SLURM_TIME_FORMAT=%s" in command.err
    assert len(command("report", "--db", "a.db", "--format", "json")["jobs"]) == 3
    command("import", listing("reused.txt", row(1, 30 * 86_400), row(2, 3601)), "--db", "a.db")


def test_importing_a_listing_loads_no_numpy(tmp_path):
    words = ["import", str(PROJECT / "examples/jobs.txt"), "--db", str(tmp_path / "new.db")]
    code = f"import sys; from joulebook.cli.main import main; print(main({words!r}), 'numpy' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split()[-2:] == ["0", "False"]
