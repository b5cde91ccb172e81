"""From settings and a plan to a memory hierarchy, and from a runner to its batcher."""

from collections.abc import Sequence
from pathlib import Path

from coli.checkpoint.store import Store
from coli.engine.batcher import Batcher
from coli.engine.prefix_cache.key import kv_key
from coli.engine.prefix_cache.saved import SavedPrefixes
from coli.engine.runner import Runner
from coli.engine.speculation.drafter import Drafter
from coli.memory.hierarchy import Hierarchy, Learning
from coli.memory.learning.history import History
from coli.memory.learning.policy import ExpertShard
from coli.memory.learning.traces import TraceWriter
from coli.memory.mirrors.opening import open_mirrors
from coli.memory.numa import Numa
from coli.memory.reader import Reader
from coli.memory.reads import ReadQueue
from coli.memory.vram.plan import VramPlan
from coli.utils.progress import Progress
from coli.utils.settings import Settings


def open_history(store: Store, settings: Settings, progress: Progress) -> History:
    experts = [len(layer) for layer in store.layout.experts]
    pin = Path(settings.pin) if settings.pin and any(experts) else None
    draft = len(store.layout.draft_experts)  # the MTP head's history outlives runs that don't load it
    return History.open(
        settings.home_folder, store.revision, experts, settings.history, pin, store.path, progress, draft
    )


def assemble(
    store: Store,
    vram: VramPlan,
    settings: Settings,
    numa: Numa,
    history: History,
    shards: Sequence[ExpertShard],
    progress: Progress,
) -> Hierarchy:
    layout, plan = store.layout, vram.ram
    mirrors = open_mirrors(store, settings.mirror, settings.disk_weights, progress)
    reader = Reader(store.remedy, settings.direct_io, mirrors)
    experts, draft = [len(layer) for layer in layout.experts], len(layout.draft_experts) * plan.needs.drafts
    trace = None
    if settings.trace and layout.has_experts:
        trace = TraceWriter(Path(settings.trace), experts, progress, draft)
    learning = Learning(history, settings.pin_budget, settings.prefetch, trace, shards)
    memory = Hierarchy(store, plan, ReadQueue(reader, settings.read_thread_count), learning, vram)
    for buffer in (memory.weights.memory, memory.weights.ring, memory.cache.memory, memory.pool.memory):
        numa.interleave(buffer)
    return memory


def batcher_for(runner: Runner, store: Store, settings: Settings, progress: Progress) -> Batcher:
    saved = None
    if settings.save_state:
        model, home, cap = runner.model, settings.home_folder, settings.state_cap
        key = kv_key(store, model)
        saved = SavedPrefixes(home, key, settings.model, model.page_bytes, model.erase_others, cap, progress)
    return Batcher(runner, Drafter(runner, settings.draft, settings.grammar_draft), saved, settings.slots)
