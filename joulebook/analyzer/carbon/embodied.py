"""The carbon of making the hardware, shared by allocation over its lifetime."""

from joulebook.analyzer.accounting.model import held_share
from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.fleet import Held
from joulebook.analyzer.node_model import NodeSet
from joulebook.core.jobs import Job
from joulebook.core.units import YEAR_S

TYPICAL_CHASSIS_KG = 200.0
TYPICAL_KG_PER_CORE = 12.5
TYPICAL_GPU_KG = 150.0
TYPICAL_LIFETIME_YEARS = 5.0

_NODE = (
    f"Making a node emitted {TYPICAL_CHASSIS_KG:g} kg CO₂e and {TYPICAL_KG_PER_CORE:g} kg more for each core. "
    "Set embodied_kg in [[hardware]]."
)
_GPU = f"Making a GPU emitted {TYPICAL_GPU_KG:g} kg CO₂e. Set gpu_embodied_kg in [[hardware]]."
_LIFETIME = f"Hardware lasts {TYPICAL_LIFETIME_YEARS:g} years. Set lifetime_years in [[hardware]]."


def embodied_g(job: Job, period: Held, nodes: NodeSet, assumptions: Assumptions) -> float:
    share = held_share(job, period, nodes)
    gpus_per_node = (period.gpus or 0) / nodes.nodes
    kg_per_year = 0.0
    for model, count in nodes.groups:
        entry = model.entry
        node_kg, gpu_kg, years = entry.embodied_kg, entry.gpu_embodied_kg, entry.lifetime_years
        if node_kg is None:
            node_kg = TYPICAL_CHASSIS_KG + TYPICAL_KG_PER_CORE * model.cores
            assumptions.add(_NODE)
        if gpu_kg is None:
            gpu_kg = TYPICAL_GPU_KG
            if gpus_per_node:
                assumptions.add(_GPU)
        if years is None:
            years = TYPICAL_LIFETIME_YEARS
            assumptions.add(_LIFETIME)
        kg_per_year += count * (node_kg * share + gpu_kg * gpus_per_node) / years
    return 1000 * kg_per_year * (period.elapsed_s or 0) / YEAR_S
