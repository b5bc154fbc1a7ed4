"""A job wastes the same, whether its energy is modelled, read by the manager or sampled."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from joulebook.analyzer.analysis import analyse
from joulebook.core.jobs import Listing
from joulebook.core.samples import GpuHold, GpuReading
from tests.support.estimates import NODE as THE_NODE
from tests.support.estimates import job, settings_of
from tests.support.simulated_node import NODE, Work, every, hardware, power, sampled

CORES = 16
RUN_S = 600
SAMPLED_NODE = replace(NODE, cores=CORES)


def energy_of(one, site, blocks=()):
    (report,) = analyse(Listing([one]), site, blocks=blocks).jobs
    return report.energy


@pytest.mark.parametrize(("reading_j", "basis"), [(None, "modelled"), (280 * 3600, "measured")])
def test_an_exclusive_job_wastes_the_cores_that_it_did_not_ask_for(reading_j, basis):
    energy = energy_of(job(8, exclusive=True, node_energy_j=reading_j), settings_of(THE_NODE))
    assert (energy.basis, energy.total_j / 3600, energy.wasted_j / 3600) == (basis, 280, 175)


@pytest.mark.parametrize("reading_j", [None, 280 * 3600])
def test_waste_is_unknown_where_use_has_no_upper_bound(reading_j):
    killed = job(8, 0.01, exclusive=True, unseen_cpu_s=8 * 3600, node_energy_j=reading_j)
    assert energy_of(killed, settings_of(THE_NODE)).wasted_j is None


def test_a_reading_of_unlike_nodes_wastes_what_their_model_does():
    site = settings_of('[[hardware]]\nnodes = "n02"\ncores = 64\nidle_watts = 400\nmax_watts = 900\n' + THE_NODE)
    half_busy = job(128, 0.5, nodes=2, node_list="n[01-02]")
    modelled = energy_of(half_busy, site)
    metered = energy_of(replace(half_busy, node_energy_j=modelled.total_j), site)
    assert modelled.wasted_j == metered.wasted_j == pytest.approx(300 * 3600)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    cpus=st.sampled_from([1, 3, 8, CORES]),
    use=st.integers(0, 20).map(lambda twentieths: twentieths / 20),
    exclusive=st.booleans(),
    watts=st.sampled_from([{}, {"idle_watts": 120}, {"idle_watts": 90, "max_watts": 410}]),
    gpus=st.integers(0, 2),
    spare_gpus=st.integers(0, 1),
    gpu_percent=st.integers(1, 100),  # In accounting, 0 may mean that the card cannot be read.
)
def test_the_model_a_reading_and_samples_agree(cpus, use, exclusive, watts, gpus, spare_gpus, gpu_percent):
    site = hardware(cores=CORES, memory_gb=16, gpus=gpus + spare_gpus, gpu_idle_watts=40, gpu_max_watts=300, **watts)
    holds = tuple(GpuHold(uuid=f"gpu{index}") for index in range(gpus))
    work = Work("1", cpus, cpus * use, 0, RUN_S, reading={"gpus": gpus, "holds": holds})
    listed = work.listed(exclusive=exclusive, gpus=gpus, gpu_utilization=gpu_percent / 100 if gpus else None)
    modelled = energy_of(listed, site)

    # The node's meter also sees the cores and the GPUs that nobody held.
    unheld_share = 0 if exclusive else 1 - cpus / CORES
    idle_j = energy_of(replace(listed, cpus=CORES, cpu_time_s=0.0, gpus=0), site).total_j
    node_j = modelled.total_j + unheld_share * idle_j + spare_gpus * 40 * RUN_S
    metered = energy_of(replace(listed, node_energy_j=node_j), site)
    assert metered.basis != "modelled"

    work.end += 1  # It is still there at the last sample.
    devices = [GpuReading(uuid=hold.uuid, utilization_percent=gpu_percent) for hold in holds]
    # Where no idle watts are set, a sampled meter teaches its own.
    meters = [[], [power("node", node_j / RUN_S)]] if watts else [[]]
    recordings = [sampled(every(60, RUN_S), own, [work], gpus=devices, node=SAMPLED_NODE) for own in meters]
    for energy in (metered, *(energy_of(listed, site, blocks) for blocks in recordings)):
        assert energy.wasted_j == pytest.approx(modelled.wasted_j, abs=1)
        assert energy.wasted_gpu_j == pytest.approx(modelled.wasted_gpu_j, abs=1)
