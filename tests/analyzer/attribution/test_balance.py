import random

import pytest
from msgspec.structs import astuple, replace

from joulebook.core.samples import GpuHold, GpuReading
from joulebook.core.settings import Settings
from joulebook.io.recording import RecordingWriter
from tests.support.simulated_node import FOUR_CORES, Work, audited, books, counter, every, hardware, power, sampled


def random_node(seed):
    """Random jobs and meters, with wraps, resets, slow ticks, gaps, clock steps and a reboot."""
    rng = random.Random(seed)
    until = rng.choice([30, 1000, 4000])
    times = [at + rng.random() for at in every(rng.choice([until / 200, until / 30]) + 1, until)]
    for _ in range(rng.randrange(3)):
        gap = rng.uniform(0, until)
        times = [at for at in times if not gap < at < gap + until * rng.random() / 3] or [0]

    def job(number):
        start = rng.uniform(-100, until)
        end = start + rng.choice([0.5, 20, until]) * rng.random()
        holds = [GpuHold(uuid="a", share_ppm=rng.choice([142_857, 10**6]), activity_percent=rng.choice([None, 0, 70]))]
        reading = {
            "memory_limit_bytes": rng.choice([None, 0, 2**33, 2**36]),
            "gpus": rng.choice([None, 0, 1, 3]),
            "holds": tuple(holds[: rng.randrange(2)]),
        }
        usage = {"frozen": rng.choice([None, 0, lambda at: int(at) % 2]), "resident_bytes": rng.choice([None, 2**34])}
        steps = [Work(name, rng.choice([None, 1]), rng.random(), start + rng.random() * 30, end) for name in "01"]
        cpus, busy_cores = rng.choice([None, 1, 2, 8]), rng.choice([0, rng.uniform(0, 4)])
        return Work(str(number % 4), cpus, busy_cores, start, end, steps[: rng.randrange(3)], reading, usage)

    def meter(domain, **fields):
        watts, reset, tick = rng.uniform(1, 500), rng.uniform(0, 3 * until), rng.choice([0.001, 0.001, 45, 700])
        lost = rng.choice([0, 0.1, 0.9])
        if rng.random() < 0.4:
            return power(domain, lambda at: None if rng.random() < lost else watts * rng.random(), **fields)
        return counter(
            domain,
            lambda at: None if rng.random() < lost else watts * (at // tick * tick + (1000 if at < reset else 0)),
            wraps_at_j=rng.choice([None, 65_712.999613, 262_143.32885]),
            **fields,
        )

    jobs = [job(number) for number in range(rng.randrange(7))]
    meters = [meter("node"), meter("cpu", name="0"), meter("cpu", name="1"), meter("memory"), meter("gpu", device="a")]
    meters = [one for one in [*meters, meter("gpu", name="accel0")] if rng.random() < 0.5]
    step_at, step_s = rng.uniform(0, 2 * until), rng.uniform(-2000, 2000)
    reboot_at = rng.uniform(0, 3 * until)
    shared = {
        "meters": meters,
        "work": jobs,
        "system_cores": rng.choice([0, 0.3]),
        "gpus": [lambda at: GpuReading(uuid="a", utilization_percent=rng.choice([None, 0, 100]))][: rng.randrange(2)],
        "clock": lambda at: at + step_s * (at > step_at),
    }
    blocks = sampled([at for at in times if at < reboot_at], **shared)
    blocks += sampled([at for at in times if at > reboot_at], boot="next", booted=reboot_at, **shared)
    listed = [job.listed(gpus=rng.choice([0, 1]), cpus=job.cpus or 1) for job in jobs if rng.random() < 0.6]
    settings = rng.choice([Settings(), FOUR_CORES, hardware(gpus=2, meter_includes_gpus=False, off_watts=0)])
    return blocks, listed, settings


@pytest.mark.slow(keep=10)
@pytest.mark.parametrize("seed", range(300))
def test_the_books_always_balance_with_no_negative_charge(seed):
    blocks, jobs, settings = random_node(seed)
    kept = books(blocks, jobs, settings)
    audit = audited(blocks, jobs, settings, kept)
    assert audit.balanced
    assert audit.jobs_mj + audit.idle_mj + audit.system_mj == audit.metered_mj + audit.modelled_mj
    for entry in (entry for book in kept for entry in book.entries):
        assert all(
            mj is None or (type(mj) is int and 0 <= mj <= entry.charge.energy_mj) for mj in astuple(entry.charge)
        )
        assert not entry.steps or sum(step.energy_mj for step in entry.steps) == entry.charge.energy_mj
    random.Random(seed).shuffle(blocks)
    assert books(blocks, jobs, settings) == kept


def test_the_audit_fails_when_a_charge_is_removed_doubled_or_moved():
    blocks = sampled(every(10, 1800), [power("node", 300)], [Work("1", 2, 1)])
    first, second = books(blocks)
    assert audited(blocks, kept=[first, second]).balanced
    without, doubled = replace(first, entries=first.entries[1:]), replace(second, entries=second.entries * 2)
    moved = replace(second, entries=second.entries + first.entries[:1])
    for kept in ([without, second], [first, doubled], [without, moved], [first], [first, second, second]):
        audit = audited(blocks, kept=kept)
        assert not audit.balanced
        assert audit.metered_mj == 300 * 1_800_000


def test_the_audit_command_prints_the_figures(joulebook, tmp_path):
    writer = RecordingWriter(tmp_path / "node.jbr")
    for block in sampled(every(10, 100), [power("node", 300)], [Work("1", 1, 1)], system_cores=1):
        writer.write(block)
    writer.close()
    (tmp_path / "site.toml").write_text("[[hardware]]\ncores = 4\nidle_watts = 100\nmax_watts = 400\n")
    done = joulebook("audit", "node.jbr", "--config", "site.toml", "--format", "csv", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stdout.splitlines()[0].startswith("metered_j,modelled_j,jobs_j,idle_j,system_j,balanced")
    assert [float(cell) for cell in done.stdout.splitlines()[1].split(",")[:5]] == [30_000, 0, 12_500, 7_500, 10_000]
