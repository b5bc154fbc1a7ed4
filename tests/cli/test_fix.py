import os
import subprocess

import pytest

from joulebook.cli import fix
from joulebook.cli.main import main
from tests.support import needs
from tests.support.fixes import fixed, runs, script_text
from tests.support.slurm_dumps import dump

WASTEFUL, FITTING = script_text("-c 16;--mem=64G;-t 240"), script_text("-c 1;--mem=3840M;-t 240")


@pytest.fixture(autouse=True)
def in_a_folder_without_slurm(monkeypatch, tmp_path):
    monkeypatch.setattr(fix, "has_slurm", lambda: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.txt").write_text(dump(*runs()))
    (tmp_path / "job.sh").write_text(WASTEFUL)


@pytest.mark.parametrize("name", ["job.sh", "my runs/job.sh"])
@pytest.mark.parametrize(
    "form",
    [
        b"#!/bin/sh\n#SBATCH -c %s\n#SBATCH --mem=%s\n./a\n",
        b"#!/bin/sh\r\n# caf\xe9 \x0c\x85\r\n#SBATCH -c %s\r\n#SBATCH --mem=%s # \xff\r\n./a",
        b"#!/bin/sh\n#SBATCH -c %s --mem %s",
    ],
)
def test_patch_makes_of_the_diff_what_write_makes(tmp_path, capsysbinary, name, form):
    script = tmp_path / name
    script.parent.mkdir(exist_ok=True)
    before, after = form % (b"16", b"64G"), form % (b"1", b"3840M")
    script.write_bytes(before)
    assert main(["fix", name, "jobs.txt"]) == 0
    assert script.read_bytes() == before
    subprocess.run([needs.program("patch"), "-p0", "--binary"], input=capsysbinary.readouterr().out, check=True)
    assert script.read_bytes() == after
    script.write_bytes(before)
    assert (main(["fix", name, "jobs.txt", "--write"]), script.read_bytes()) == (0, after)


def test_with_nothing_to_change_there_is_no_diff_and_no_write(tmp_path, capsys):
    (tmp_path / "job.sh").write_text(FITTING)
    (tmp_path / "jobs.txt").write_text(dump(*runs(1, "3840M")))
    before = (tmp_path / "job.sh").stat()
    assert main(["fix", "job.sh", "jobs.txt", "--write"]) == 0
    out, err = capsys.readouterr()
    assert (out, (tmp_path / "job.sh").stat().st_ino) == ("", before.st_ino)
    assert "nothing to change" in err


def test_a_write_keeps_the_link_the_mode_and_the_owner(tmp_path):
    real = (tmp_path / "job.sh").rename(tmp_path / "real.sh")
    (tmp_path / "job.sh").symlink_to("real.sh")
    if os.geteuid() == 0:
        os.chown(real, 61001, 61002)
    real.chmod(0o2750)
    before = real.stat()
    assert main(["fix", "job.sh", "jobs.txt", "--write"]) == 0
    after = real.stat()
    assert (real.read_text(), (tmp_path / "job.sh").is_symlink()) == (FITTING, True)
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert sorted(os.listdir()) == ["job.sh", "jobs.txt", "real.sh"]


def test_a_script_with_hard_links_is_not_parted_from_them(tmp_path, capsys):
    os.link("job.sh", "other.sh")
    assert (main(["fix", "job.sh", "jobs.txt", "--write"]), (tmp_path / "job.sh").read_text()) == (1, WASTEFUL)
    assert "hard links" in capsys.readouterr().err


def test_an_edit_made_meanwhile_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(fix, "has_slurm", lambda: not (tmp_path / "job.sh").write_text("mine"))
    assert (main(["fix", "job.sh", "jobs.txt", "--write"]), (tmp_path / "job.sh").read_text()) == (1, "mine")
    assert sorted(os.listdir()) == ["job.sh", "jobs.txt"]


@pytest.mark.parametrize(
    ("header", "difference"),
    [
        ("-c 32 --mem=64G", "more CPUs"),
        ("-c 16 --mem=128G", "more memory"),
        ("-c 16 --mem-per-cpu=8G", "more memory"),
        ("-c 16 --mem=64G -t 1-0", "more time"),
        ("-c 16 --mem=64G -G 1", "more GPUs"),
        ("-N 2 -c 8 --mem=32G", "another number of nodes"),
        ("-c 8 --mem=64G", "fewer CPUs"),
    ],
)
def test_a_script_is_not_sized_by_runs_of_another_request(tmp_path, capsys, header, difference):
    assert fixed(tmp_path, script_text(header), runs()) == (0, script_text(header))
    out, err = capsys.readouterr()
    assert out == "" and f"asks for {difference} than its latest run, job 3" in err


def hungry(**fields):
    return runs(peak="60G", busy=16, count=1, first=9, **fields)


@pytest.mark.parametrize(
    ("other", "counts"),
    [
        (hungry(User="bob"), True),
        (hungry(SubmitLine=""), True),
        (hungry(JobName="sweep-9", SubmitLine="sbatch -J sweep-9 job.sh"), True),
        (hungry(JobName="other.sh", SubmitLine="sbatch other.sh"), False),
        (hungry(SubmitLine="sbatch elsewhere/job.sh"), False),
        (hungry(cpus=64, JobName="named-by-another-job.sh"), False),
    ],
)
def test_the_runs_are_those_of_the_script(tmp_path, other, counts):
    assert fixed(tmp_path, WASTEFUL, [*runs(), *other]) == (0, WASTEFUL if counts else FITTING)


def test_a_job_names_the_family_of_a_script_that_was_renamed(tmp_path, capsys):
    rows = runs(JobName="old", SubmitLine="sbatch old.sh")
    assert fixed(tmp_path, WASTEFUL, rows) == (1, WASTEFUL)
    assert "--job" in capsys.readouterr().err
    assert fixed(tmp_path, WASTEFUL, rows, "--job", "7") == (1, WASTEFUL)
    assert fixed(tmp_path, WASTEFUL, rows, "--job", "1") == (0, FITTING)
    assert "rests on 3 runs" in capsys.readouterr().err


def test_a_database_gives_only_ones_own_runs_unless_a_job_is_named(tmp_path, monkeypatch, database_location):
    database = ["--db", database_location(tmp_path / "books.db")]
    (tmp_path / "jobs.txt").write_text(dump(*runs(), *hungry(User="bob")))
    assert main(["import", "jobs.txt", *database]) == 0
    for caller, flags, status, text in [
        ("carol", [], 1, WASTEFUL),
        ("alice", [], 0, FITTING),
        ("bob", ["--job=2"], 0, FITTING),
    ]:
        monkeypatch.setattr(fix, "own_name", lambda caller=caller: caller)
        (tmp_path / "job.sh").write_text(WASTEFUL)
        assert (main(["fix", "job.sh", "--write", *database, *flags]), (tmp_path / "job.sh").read_text()) == (
            status,
            text,
        )


def test_a_variable_that_overrides_the_change_is_named(monkeypatch, capsys):
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "64G")
    assert main(["fix", "job.sh", "jobs.txt"]) == 0
    assert "SBATCH_MEM_PER_NODE is set" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n2\n", "line 3: a heterogeneous job"),
        (b"\x7fELF\2\1\0\0", "is not a job script"),
        (WASTEFUL.encode("utf-16"), "is not a job script"),
        (b"JobID|State\n1|COMPLETED\n", "is not a job script"),
        (WASTEFUL.encode("utf-8-sig"), "byte order mark"),
        (b"", "is not a job script"),
        (b"#!/bin/sh\n#PBS -l nodes=2\n", "a script for PBS"),
        (b"#!/bin/sh\n#flux: -N2\n", "a script for Flux"),
        (b"#!/bin/sh\n#SBATCH -c 16\n#PBS -l mem=9gb\n", "--ignore-pbs"),
        (WASTEFUL.replace("\n", "\r").encode(), "carriage returns"),
        (b"#!/bin/sh\n#SBATCH --mem-per-gpu=1.5G\n", "line 2: --mem-per-gpu cannot be '1.5G'"),
        (WASTEFUL.encode() + b"#" * 2**22, "larger than 4 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_no_slurm_script_is_refused_and_left_alone(tmp_path, capsys, data, said):
    assert fixed(tmp_path, data, runs()) == (1, data)
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("name", "status"), [("-", 2), (".", 2), ("/dev/zero", 2), ("missing.sh", 1)])
def test_a_script_is_a_file(capsys, name, status):
    assert main(["fix", name, "jobs.txt"]) == status
    assert name in capsys.readouterr().err
