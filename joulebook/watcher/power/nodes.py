"""A node's power as it counts against a cap: read where it has meters, and modelled as the books model it elsewhere."""

from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.expected import Expected
from joulebook.analyzer.node_model import TYPICAL_GPU_USE, NodeModel, watts_at
from joulebook.core.nodes import NodeInfo
from joulebook.core.power import DomainPower, NodePower
from joulebook.watcher.power.readings import Reading


class NodeKind:
    """What is the same for all the nodes of one model."""

    def __init__(self, model: NodeModel) -> None:
        self._model = model
        self._expected = expected = Expected(model, (), Assumptions())
        self._domains = {}
        for domain in ("cpu", "memory"):
            idle_watts = expected.component_baseline_watts(domain)
            if idle_watts is None:
                idle_watts = expected.assumed_baseline_watts(domain)
            self._domains[domain] = DomainPower(None, idle_watts, expected.component_curve_watts(domain)[-1])

    def silent(self, info: NodeInfo, last: Reading | None) -> NodePower:
        """No less than it was last seen to draw, whatever the settings say."""
        model, gpus = self._model, self._gpus(last)
        worst_watts = model.max_watts_with(gpus)
        if last is not None:
            worst_watts = max(worst_watts, self.heard(info, last).watts)
        return NodePower(
            name=info.name,
            cluster=info.cluster,
            partitions=info.partitions,
            watts=worst_watts,
            idle_watts=model.idle_watts_with(gpus),
            worst_watts=worst_watts,
            source="silent",
            modelled_watts=worst_watts,
            cpu=self._domains["cpu"],
            memory=self._domains["memory"],
            gpu=DomainPower(None, gpus * model.gpu_idle_watts, gpus * model.gpu_max_watts),
        )

    def off(self, info: NodeInfo) -> NodePower:
        watts = self._expected.off_watts()
        return replace(self.silent(info, None), watts=watts, modelled_watts=watts, source="off")

    def heard(self, info: NodeInfo, reading: Reading) -> NodePower:
        model, gpus = self._model, self._gpus(reading)
        gpu_watts = sum(watts for _, watts in reading.gpus) if reading.gpus else reading.unnamed_gpus
        if reading.node is not None:
            metered_watts, modelled_watts = reading.node, 0.0
        else:
            metered_watts, modelled_watts = (reading.cpu or 0) + (reading.memory or 0), self._rest_of_host(reading)
        if reading.node is None or not model.entry.meter_includes_gpus:
            metered_watts += gpu_watts or 0
            modelled_watts += self._unread_gpus(reading, gpus)
        watts = metered_watts + modelled_watts
        cpu, memory = self._domains["cpu"], self._domains["memory"]
        return NodePower(
            name=info.name,
            cluster=info.cluster,
            partitions=info.partitions,
            watts=watts,
            idle_watts=model.idle_watts_with(gpus),
            worst_watts=max(model.max_watts_with(gpus), watts),
            source="modelled" if not metered_watts else "partly-modelled" if modelled_watts else "metered",
            modelled_watts=modelled_watts,
            sampled_s=reading.sampled_s,
            cpu=DomainPower(reading.cpu, cpu.idle_watts, cpu.worst_watts),
            memory=DomainPower(reading.memory, memory.idle_watts, memory.worst_watts),
            gpu=DomainPower(gpu_watts, gpus * model.gpu_idle_watts, gpus * model.gpu_max_watts),
            gpu_watts=reading.gpus,
            job_ids=reading.job_ids,
        )

    def _gpus(self, reading: Reading | None) -> int:
        return max(self._model.gpus or 0, *((reading.gpus_read, len(reading.gpu_loads)) if reading else (0,)))

    def _rest_of_host(self, reading: Reading) -> float:
        read = (("cpu", reading.cpu), ("memory", reading.memory))
        covered = [domain for domain, watts in read if watts is not None or reading.gpus_include_cpu]
        baseline_watts = self._model.idle_watts - sum(self._domains[domain].idle_watts or 0 for domain in covered)
        load = 1.0 if reading.busy_cpus is None else reading.busy_cpus / self._model.cores
        return watts_at(self._expected.other_curve_watts(max(baseline_watts, 0), covered), load)

    def _unread_gpus(self, reading: Reading, gpus: int) -> float:
        if not (unread := gpus - reading.gpus_read):
            return 0.0
        read = dict(reading.gpus)
        loads = [load for uuid, load in reading.gpu_loads if uuid not in read][:unread]
        # Of a device that the collector cannot see, it is only known whether any job could be using it.
        loads += [None if reading.job_ids else 0.0] * (unread - len(loads))
        return sum(self._model.gpu_watts(TYPICAL_GPU_USE if load is None else load) for load in loads)
