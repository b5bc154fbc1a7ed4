import pytest

from joulebook.core.errors import InputError
from joulebook.managers.slurm.script import flag_options, job_request, script_options


def of_flags(text):
    return job_request(flag_options(text.split(), "the flags")[0].given)


def of_script(text):
    return script_options(enumerate(text.split("\n"), 1), "job.sh")


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("-t 90", "time_limit_s", 5400),
        ("-t 1:01", "time_limit_s", 120),
        ("-t1:30:00", "time_limit_s", 5400),
        ("--time 2-3", "time_limit_s", 183_600),
        ("--time=2-3:30", "time_limit_s", 185_400),
        ("-t 0", "time_limit_s", None),
        ("-a 0-15:4%2", "array_tasks", 4),
        ("-a 0,6,5-7", "array_tasks", 4),
        ("-N 2-4 --ntasks-per-node=3 -c 2", "cpus", 12),
        ("-n 10 --ntasks-per-node 4", "nodes", 3),
        ("-Hvn4 -o -n8 --comment -n9", "cpus", 4),
        ("-N 2 --gres=gpu:a100:2,tmp:10G --cpus-per-gpu=8", "cpus", 32),
        ("--gres=gpu:a100", "gpu_type", "a100"),
        ("--gres=gpu", "gpus_per_node", 1),
        ("-n 3 --gpus-per-task=2", "gpus", 6),
        ("-G 2 --ntasks-per-gpu=3", "cpus", 6),
        ("-G a100_3g.20gb:1", "gpus", pytest.approx(3 / 7)),
        ("--mem=1G -n 2 --mem-per-cpu=512", "memory_bytes", 2**30),
        ("--exclusive=user", "exclusive", False),
        ("--part=gpu", "partition", "gpu"),
    ],
)
def test_flags_mean_what_they_mean_to_sbatch(flags, field, value):
    assert getattr(of_flags(flags), field) == value


def test_only_the_lines_that_sbatch_reads_count():
    text = "#!/bin/sh\n\n##SBATCH -n 9\n#SBATCH -J 'a b' -n 2 # -n 3\n  #SBATCH -n 4\ncd x\n#SBATCH -n 5\n"
    found = of_script(text)
    request = job_request(found.given)
    assert (request.name, request.cpus) == ("a b", 2)
    assert [note.split(" ")[2] for note in found.notes] == ["5", "7"]


@pytest.mark.parametrize(
    "line", ["-n 0", "-n $N", "-t 1h", "-a 5-1", "-a 0-999999999", "--mem=1.5G", "-J 'a", "hetjob", "-n", "n=4"]
)
def test_a_line_that_cannot_be_read_is_named(line):
    with pytest.raises(InputError, match=r"job\.sh, line 2"):
        job_request(of_script(f"#!/bin/sh\n#SBATCH {line}").given)
