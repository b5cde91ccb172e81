"""What a node, be it the driver or a worker, measures of itself for placement."""

from coli.checkpoint.store import Store
from coli.compute.gpu.speeds import TRIAL_BYTES, cpu_rates
from coli.engine.cluster.placement import NodeInfo
from coli.memory.drives import read_speed
from coli.memory.plan import Plan
from coli.utils.files import reading
from coli.utils.settings import Settings

_DISK_SECONDS = 0.2


def facts_of(store: Store, plan: Plan, settings: Settings) -> NodeInfo:
    """Before its cache fills, since the trials take memory. Mirrors and GPUs show later, in its pace."""
    needs, files = plan.needs, store.expert_files
    threads = min(settings.read_thread_count, plan.staging_slots)
    with reading(store.path, store.remedy):
        disk = read_speed(files, needs.slot, _DISK_SECONDS, threads, settings.direct_io)
    rates = cpu_rates(store.layout.precision.bulk, min(TRIAL_BYTES, plan.budget_bytes // 16))
    lacking, nothing = store.layout.lacking(needs.drafts), [frozenset[int]()] * len(plan.room)
    return NodeInfo(disk, rates, plan.room, lacking, nothing, plan.chunk_rows, plan.budget_bytes)
