"""What saved attention state is valid for."""

import hashlib
import inspect
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numba
import numpy as np

from coli.checkpoint.container import Container
from coli.checkpoint.store import Store
from coli.experts import Experts
from coli.kernels.attention import PAGE_TOKENS
from coli.kernels.jit import REVISION
from coli.memory.weights import Weights
from coli.models.base import Model


def state_key(store: Store, model: Model[Any]) -> str:
    """It changes with anything that changes the arithmetic, or the layout of a page."""
    layout = store.layout
    precision = replace(layout.precision, exceptions=dict(sorted(layout.precision.exceptions.items())))
    weights = store.revision, _contents(store), precision, layout.table.omitted, layout.stored_experts
    family: tuple[object, ...] = (
        type(model).__qualname__,
        model.config,
        model.state_bytes,
        model.page_bytes,
        PAGE_TOKENS,
    )
    family += (model.carried_bytes,)  # a drafter may add to that alone
    digest = hashlib.sha256(repr((weights, family, REVISION, numba.__version__, np.__version__)).encode())
    for path in _forward_sources(model):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _contents(store: Store) -> object:
    if isinstance(store, Container):
        return sorted(store.manifest.checksums.items()), _stamps(store.unchecked_files)
    # Other stores have no checksums, and their revision only samples. A fetched indexer lies outside `files`.
    fetched = (extent.path for record in store.layout.dense for extent in store.stored(record).extents)
    return _stamps({*store.files, *fetched})


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)


def _forward_sources(model: Model[Any]) -> list[Path]:
    models, experts, weights, family = (
        Path(inspect.getfile(kind)) for kind in (Model, Experts, Weights, type(model))
    )
    return [*sorted(models.parent.glob("*.py")), *sorted(experts.parent.glob("*.py")), weights, family]
