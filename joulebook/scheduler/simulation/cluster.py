"""The simulated nodes: which cores are free, and which nodes are off."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf

from msgspec import Struct

from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import joined
from joulebook.scheduler.decisions import Switch
from joulebook.scheduler.policies.power_down import RATE_WINDOW_S
from joulebook.scheduler.simulation.records import NodeGroup
from joulebook.scheduler.snapshot import Node, Nodes, Pool

Cores = tuple[int, int]  # the end is left out


class _Pool(Struct, gc=False):
    group: NodeGroup  # its first
    cpus: int = 0
    free_cpus: int = 0
    off_cpus: int = 0
    idle_watts: float = 0.0
    open: list[int] = []  # a heap of the nodes that may have a free core

    def view(self) -> Pool:
        return Pool(
            name=self.group.partition,
            cpus=self.cpus,
            free_cpus=self.free_cpus,
            off_cpus=self.off_cpus,
            idle_watts_per_cpu=self.idle_watts / self.cpus,
            speed=self.group.speed,
            power_factor=self.group.power_factor,
        )


class Host(Struct, gc=False, eq=False):
    index: int
    name: str
    group: NodeGroup
    pool: _Pool
    free: list[Cores]
    free_cpus: int
    listed: bool = True  # in its pool's heap

    def view(self, since_s: float) -> Node:
        return Node(self.name, self.group.partition, self.group.cpus, since_s)


Holding = list[tuple[Host, Cores]]


class Cluster:
    """A job gets the lowest free cores, which packs the nodes and leaves the last ones idle."""

    def __init__(self, groups: Sequence[NodeGroup], now_s: float) -> None:
        self.pools: dict[str, _Pool] = {}
        self._hosts: list[Host] = []
        self.cpus = 0
        for group in groups:
            for name in group.names:
                pool = self.pools.setdefault(group.partition, _Pool(group))
                pool.open.append(len(self._hosts))
                cores = self.cpus, self.cpus + group.cpus
                self._hosts.append(Host(len(self._hosts), name, group, pool, [cores], group.cpus))
                self.cpus += group.cpus
                pool.cpus = pool.free_cpus = pool.cpus + group.cpus
                pool.idle_watts += group.idle_watts
        self._by_name = {host.name: host for host in self._hosts}
        if len(self._by_name) < len(self._hosts):
            twice = next(host.name for host in self._hosts if self._by_name[host.name] is not host)
            raise JoulebookError(f"the node {twice} is in the cluster twice. Name each node once.")
        self.idle_watts = sum(pool.idle_watts for pool in self.pools.values())
        self.saved_watts = 0.0  # by the nodes that are off
        self.busy_cpus = 0
        self.suspends = 0
        self.off: OrderedDict[int, Node] = OrderedDict()
        self._idle = OrderedDict((host.index, host.view(now_s)) for host in reversed(self._hosts))
        self._booting: dict[int, Node] = {}
        self._boots: list[tuple[float, int]] = []
        self._parked: dict[int, Cores] = {}  # the cores of the nodes that are not up
        self._suspended_s: deque[float] = deque()
        self._resumed_s: deque[float] = deque()

    @property
    def next_boot_s(self) -> float:
        return self._boots[0][0] if self._boots else inf

    def nodes(self, now_s: float) -> Nodes:
        for times_s in (self._suspended_s, self._resumed_s):
            while times_s and times_s[0] + RATE_WINDOW_S <= now_s:
                times_s.popleft()
        return Nodes(
            idle=self._idle.values(),
            off=self.off.values(),
            booting=self._booting.values(),
            suspended_s=self._suspended_s,
            resumed_s=self._resumed_s,
        )

    def take(self, cpus: int, partition: str | None) -> Holding | None:
        """None if too few are free."""
        pools = list(self.pools.values()) if partition is None else [self.pools[partition]]
        if cpus > sum(pool.free_cpus for pool in pools):
            return None
        self.busy_cpus += cpus
        holding: Holding = []
        for pool in pools:
            while cpus and pool.free_cpus:
                host = self._hosts[pool.open[0]]
                if not host.free:
                    heappop(pool.open)
                    host.listed = False
                    continue
                self._idle.pop(host.index, None)
                first, end = host.free.pop(0)
                if end - first > cpus:
                    host.free.insert(0, (first + cpus, end))
                    end = first + cpus
                holding.append((host, (first, end)))
                cpus -= end - first
                host.free_cpus -= end - first
                pool.free_cpus -= end - first
        return holding

    def give_back(self, holding: Holding, now_s: float) -> None:
        for host, cores in holding:
            self.busy_cpus -= cores[1] - cores[0]
            self._free(host, cores, now_s)

    def switch(self, switch: Switch, now_s: float) -> bool:
        """False if the node is in no state for it."""
        host = self._by_name.get(switch.node)
        if host is None or (self._idle if switch.ready_s is None else self.off).pop(host.index, None) is None:
            return False
        cpus, saved_watts = host.group.cpus, host.group.idle_watts - host.group.off_watts
        if switch.ready_s is None:
            self.off[host.index] = host.view(now_s)
            self.off.move_to_end(host.index, last=False)  # The last to go is the first to come back.
            self._parked[host.index] = host.free.pop()
            host.free_cpus = 0
            host.pool.free_cpus -= cpus
            host.pool.off_cpus += cpus
            self.saved_watts += saved_watts
            self._suspended_s.append(now_s)
            self.suspends += 1
        else:
            self._booting[host.index] = host.view(switch.ready_s)
            heappush(self._boots, (max(switch.ready_s, now_s), host.index))
            host.pool.off_cpus -= cpus
            self.saved_watts = self.saved_watts - saved_watts if self.off else 0.0
            self._resumed_s.append(now_s)
        return True

    def finish_boots(self, now_s: float) -> None:
        while self._boots and self._boots[0][0] <= now_s:
            index = heappop(self._boots)[1]
            del self._booting[index]
            self._free(self._hosts[index], self._parked.pop(index), now_s)

    def _free(self, host: Host, cores: Cores, now_s: float) -> None:
        host.free = joined([*host.free, cores]) if host.free else [cores]
        host.free_cpus += cores[1] - cores[0]
        host.pool.free_cpus += cores[1] - cores[0]
        if not host.listed:
            host.listed = True
            heappush(host.pool.open, host.index)
        if host.free_cpus == host.group.cpus:
            self._idle[host.index] = host.view(now_s)
