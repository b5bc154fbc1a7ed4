import pytest

from joulebook.core.units import GIB, MIB
from joulebook.managers.slurm.fix.job_script import JobScript, edited, size_like, time_like


def after(lines, changes):
    script = JobScript(f"#!/bin/sh\n{lines}true".encode(), "job.sh")
    return edited(script.text, script.options, changes).removeprefix("#!/bin/sh\n").removesuffix("true")


@pytest.mark.parametrize(
    "line",
    [
        "#SBATCH -c {}",
        "#SBATCH -c{}",
        "#SBATCH -Hvc{}",
        "#SBATCH-c{}",
        "#SBATCH\t--cpus-per-task   {}\t",
        "#SBATCH --cpus-per-task={}\r",
        "#SBATCH --cpus-per-t={}",
        '#SBATCH --cpus-per-task="{}"',
        "#SBATCH '--cpus-per-task={}'",
        "#SBATCH -n 16 -c {} -J 'x -c 16'   # 16 of them",
        "#SBATCH -c {}#16",
        "#SBATCH -c 16\n##SBATCH -c 16\n#SBATCH -c {}\n  #SBATCH -c 16\nls\n#SBATCH -c 16",
    ],
)
def test_only_the_value_that_counts_is_changed(line):
    assert after(line.format(16) + "\n", {"cpus-per-task": "4"}) == line.format(4) + "\n"


def test_a_value_with_quotes_inside_it_is_written_anew():
    assert after('#SBATCH -c 1"6" -n2\n', {"cpus-per-task": "4"}) == "#SBATCH --cpus-per-task=4 -n2\n"


@pytest.mark.parametrize(
    ("lines", "left"),
    [
        ("#SBATCH --exclusive\n#SBATCH -n2\n#SBATCH --exclus \r\n", "#SBATCH -n2\n"),
        ("#SBATCH --exclusive -n2\n", "#SBATCH -n2\n"),
        ("#SBATCH -n2  --exclusive  # why\n", "#SBATCH -n2  # why\n"),
        ("#SBATCH --exclusive --gpus 2\n", ""),
        ("#SBATCH --exclusive  # for timing\n", "# for timing\n"),
        ("#SBATCH --exclusive #SBATCH -n 9\n", "##SBATCH -n 9\n"),
        ("#SBATCH -HG 2 -n2\n", "#SBATCH -H -n2\n"),
    ],
)
def test_a_removed_option_leaves_its_neighbours_and_comments(lines, left):
    assert after(lines, {"exclusive": None, "gpus": None}) == left


@pytest.mark.parametrize(
    ("lines", "result"),
    [
        ("", "#SBATCH --mem=2G\n"),
        ("#SBATCH -n2\r\n\r\n# then\r\n", "#SBATCH -n2\r\n#SBATCH --mem=2G\r\n\r\n# then\r\n"),
        ("ls\n#SBATCH --mem=9G\n", "#SBATCH --mem=2G\nls\n#SBATCH --mem=9G\n"),
    ],
)
def test_a_new_option_goes_where_sbatch_reads_it(lines, result):
    assert after(lines, {"mem": "2G"}) == result


@pytest.mark.parametrize(
    ("old", "size_bytes", "new"),
    [
        ("64G", 4 * GIB, "4G"),
        ("64gb", 1536 * MIB, "1536mb"),
        ("64000", 4 * GIB, "4096"),
        ("64000MB", 4 * GIB + 1, "4097MB"),
        ("1T", 4 * GIB, "4G"),
        ("9000000K", MIB, "1024K"),
        ("0", 4 * GIB, "4G"),
    ],
)
def test_a_size_keeps_its_unit(old, size_bytes, new):
    assert size_like(size_bytes, old) == new


@pytest.mark.parametrize(
    ("old", "minutes", "new"),
    [
        ("600", 90, "90"),
        ("600:00", 90, "90:00"),
        ("48:00:00", 90, "01:30:00"),
        ("9:00:00", 1800, "30:00:00"),
        ("2-00:00:00", 90, "0-01:30:00"),
        ("02-0", 1560, "01-2"),
        ("2-00", 90, "0-01:30"),
        ("2-00:00", 120, "0-02:00"),
        ("UNLIMITED", 90, "01:30:00"),
        (None, 1560, "1-02:00:00"),
    ],
)
def test_a_time_keeps_its_format(old, minutes, new):
    assert time_like(minutes * 60, old) == new
