"""Writing one machine's share of a model: a container with only some of the records."""

from pathlib import Path

from coli.checkpoint.layout import Layout
from coli.checkpoint.share import Share
from coli.checkpoint.store import Store
from coli.engine.loader.opening import require_experts
from coli.engine.loader.records import copy_records
from coli.memory.mirrors.index import fingerprint
from coli.utils.errors import ColiError
from coli.utils.progress import Progress


def stage_share(
    store: Store, folder: Path, part: int, weights: tuple[int, ...], copies: int, progress: Progress
) -> Layout:
    """Run again, it resumes, or mends what is damaged."""
    whole = store.layout
    require_experts(store.path, whole, "Run it on one machine.")
    if whole.absent:
        raise ColiError(f"{store.folder} is itself a share. Give the whole model.")
    share = Share(fingerprint(store), part, weights, copies)
    layout = Layout(whole.spec, whole.precision, whole.stored_experts, share=share)
    if not layout.files:
        raise ColiError(f"This model has too few experts for {share} to get any. Use fewer parts.")
    copy_records(store, layout, folder, progress)
    return layout
