"""What the checks share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from coli.chat.tokenizer import Tokenizer
from coli.doctor.survey import Survey, survey
from coli.engine import INTERPRETER_BYTES
from coli.memory.machine import Machine, return_free_memory, rss_bytes
from coli.memory.plan import Needs, make_plan
from coli.memory.reads import READ_THREADS
from coli.progress import Progress
from coli.settings import Settings


class Fit(NamedTuple):
    description: str
    streamed_dense_bytes: int
    holds_all_experts: bool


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
    def fit(self) -> Fit | None:
        """The plan that a run would make, if the model is known. It raises what a run would."""
        family, layout, settings = self.model.family, self.model.layout, self.settings
        if not (family and layout):
            return None
        model, config = family.model_class(family.config, layout.precision.state_bytes), family.config
        needs = Needs.of(
            layout,
            model.page_bytes,
            config.max_position_embeddings,
            config.num_experts_per_tok,
            self.read_threads * self.model.scratch_bytes,
            model.dense_rows,
            model.extra_row_bytes,
        )
        return_free_memory()
        runtime = needs.runtime + INTERPRETER_BYTES + max(0, rss_bytes() - self._rss_before)
        budget = self.machine.budget(settings.ram, Progress())
        plan = make_plan(replace(needs, runtime=runtime), budget, settings.expert_cache, settings.ctx)
        return Fit(str(plan), needs.dense - plan.dense_bytes, sum(plan.quotas) == plan.experts)
