"""What the checks share."""

from dataclasses import dataclass, field
from functools import cached_property

from coli.chat.tokenizer import Tokenizer
from coli.doctor.survey import Survey, survey
from coli.engine import plan_for
from coli.library import plan_model, sized_model
from coli.memory.machine import Machine, return_free_memory, rss_bytes
from coli.memory.plan import Plan
from coli.memory.reads import READ_THREADS
from coli.progress import Progress
from coli.settings import Settings


@dataclass
class Exam:
    settings: Settings
    progress: Progress = field(default_factory=Progress)
    deep: bool = False
    machine: Machine = field(default_factory=Machine.probe)
    tokenizer: Tokenizer | None = field(default=None, init=False)  # kept, so that its memory is counted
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
    def plan(self) -> Plan | None:
        """The one that a run would make, if the model is known. It raises what a run would."""
        family, layout, store, settings = (
            self.model.family,
            self.model.layout,
            self.model.store,
            self.settings,
        )
        if not (family and layout):
            return None
        model = sized_model(family, layout, settings, Progress())
        return_free_memory()
        grown = max(0, rss_bytes() - self._rss_before)
        budget = self.machine.budget(settings.ram, Progress())
        return plan_model(model, layout, store, settings, lambda n: plan_for(n, budget, settings, grown))[1]
