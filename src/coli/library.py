"""From a model's name to its weights on disk and its family, ready to be planned and loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coli.checkpoint.container import Container, read_manifest
from coli.checkpoint.files import read_json
from coli.checkpoint.published import CONFIG
from coli.kernels.selfcheck import check_kernels
from coli.memory.plan import Needs
from coli.models import Family
from coli.models.base import Model
from coli.progress import Progress
from coli.settings import Settings
from coli.sources import runnable_folder


@dataclass(frozen=True)
class Opened:
    store: Container
    model: Model[Any]
    template: Path | None = None  # a chat template to use if the model's folder has none

    def needs(self, runtime_bytes: int) -> Needs:
        model, config = self.model, self.model.config
        longest, chosen = config.max_position_embeddings, config.num_experts_per_tok
        return Needs.of(self.store.layout, model.page_bytes, longest, chosen, runtime_bytes)


def open_model(settings: Settings, progress: Progress) -> Opened:
    folder = runnable_folder(settings.model, settings.home_folder, progress)
    manifest = read_manifest(folder)
    family = Family.of(read_json(folder / CONFIG, manifest.remedy(folder)), settings.model)
    model = family.model_class(family.config, manifest.precision.state_bytes)
    container = Container(folder, manifest, family.table)
    check_kernels(manifest.precision.encodings, model.kernel_checks(), progress)
    return Opened(container, model)
