"""What the checks share."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from coli.chat.tokenizer import Tokenizer
from coli.checkpoint.layout import Layout
from coli.devices.cards import Search
from coli.doctor.findings import Notices
from coli.doctor.survey import Survey, survey
from coli.errors import ColiError
from coli.library import find_gpus, plan_cards, plan_for, plan_model, sized_model
from coli.memory.machine import Machine, return_free_memory, rss_bytes
from coli.memory.plan import Plan
from coli.memory.reads import READ_THREADS
from coli.memory.vram.plan import VramPlan
from coli.models.base import Model
from coli.progress import Progress
from coli.settings import Settings


@dataclass
class Exam:
    settings: Settings
    progress: Progress = field(default_factory=Progress)
    deep: bool = False
    machine: Machine = field(default_factory=Machine.probe)
    tokenizer: Tokenizer | None = field(default=None, init=False)  # kept, so that its memory is counted
    gpu_notices: Notices = field(default_factory=Notices, init=False)
    _rss_before: int = field(default_factory=rss_bytes, init=False)

    @cached_property
    def model(self) -> Survey:
        return survey(self.settings)

    @property
    def threads(self) -> int:
        return self.settings.threads or self.machine.default_threads

    @property
    def read_threads(self) -> int:
        return self.settings.read_threads or READ_THREADS

    @cached_property
    def _sized(self) -> tuple[Model[Any], Layout] | None:
        if not ((family := self.model.family) and (layout := self.model.layout)):
            return None
        layout = layout.with_float_inputs() if self.settings.float_inputs else layout
        return sized_model(family, layout, self.settings, Progress()), layout

    @cached_property
    def _budget(self) -> int:
        return self.machine.budget(self.settings.ram, Progress())

    @cached_property
    def gpus(self) -> Search | None:
        """If the model is known."""
        return self._sized and find_gpus(*self._sized, self.settings, self._budget, self.gpu_notices)

    @cached_property
    def vram(self) -> VramPlan | None:
        """The plan that a run would make, if the model is known. It raises what a run would."""
        if not self._sized:
            return None
        (model, layout), settings, gpus = self._sized, self.settings, None
        with suppress(ColiError):  # which the check of GPUs tells
            gpus = self.gpus
        return_free_memory()
        grown = max(0, rss_bytes() - self._rss_before)
        plan = partial(plan_for, budget=self._budget, settings=settings, grown=grown)
        _, alone = plan_model(model, layout, self.model.store, settings, plan)
        return plan_cards(model, layout, alone, gpus.cards if gpus else [], self.gpu_notices)

    @property
    def plan(self) -> Plan | None:
        """Its part for RAM."""
        return self.vram.ram if self.vram else None
