"""`load`, `convert` and `Engine`: the public Python API, which the commands use too."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from coli.assembly import assemble, batcher_for, open_history
from coli.chat.answer import Answer
from coli.chat.budget import Choose, within_budget, without_calls
from coli.chat.calls.use import ToolChoice, ToolUse
from coli.chat.messages import Messages, Tools
from coli.chat.together import Key, outcomes
from coli.chat.tokenizer import TOKENIZER, Tokenizer, has_tokenizer
from coli.chat.wording import Wording
from coli.checkpoint.files import read_json
from coli.checkpoint.precision import Precision
from coli.checkpoint.published import CONFIG, is_synthetic
from coli.cluster.opening import connected
from coli.decoding.batcher import Batcher
from coli.decoding.events import Done, labelled
from coli.decoding.generation import Constraint, Generation, Rules
from coli.decoding.jobs import AllRows, Reading
from coli.decoding.logprobs import MAX_TOP
from coli.decoding.runner import Runner
from coli.decoding.sampler import Sampler, Sampling
from coli.errors import ColiError, ContextOverflow, check_number
from coli.grammar.definition import Grammar
from coli.kernels.isa import NATIVE
from coli.kernels.jit import Rows
from coli.kernels.team import team
from coli.library import check_share, find_gpus, open_model, plan_cards, plan_for, plan_model
from coli.memory import machine
from coli.memory.needs import LOGIT_ROWS, Needs
from coli.memory.numa import Numa
from coli.memory.plan import Plan
from coli.memory.vram.plan import VramPlan
from coli.profiles import tuned
from coli.progress import Advance, Progress, StderrProgress
from coli.settings import Settings
from coli.sources import convert_model

if TYPE_CHECKING:
    from coli.grammar.constraint import Constraints

PathOrName = str | os.PathLike[str]


def load(model: PathOrName | None = None, *, progress: Progress | None = None, **settings: Any) -> "Engine":
    """Load a folder or a hub id, converting it first if it is no container.

    The keywords are the fields of `Settings`, such as `ram`, `expert_cache`, `threads` and `ctx`.
    Sizes are bytes, or text such as "4GB". Slow steps show on stderr, unless `progress` is another.
    """
    progress = progress or StderrProgress()
    return Engine(Settings.resolve({**settings, "model": model}, os.environ, progress.notice), progress)


class Converted(NamedTuple):
    folder: Path
    precision: Precision
    size_bytes: int
    files_written: int  # 0 if the container was whole already


def convert(
    source: PathOrName,
    destination: PathOrName,
    *,
    experts: str | None = None,
    dense: str | None = None,
    threads: int | None = None,
    delete_source: bool = False,
    progress: Progress | None = None,
) -> Converted:
    """Write a container from a folder or a hub id. Run again, it resumes, or mends what is damaged."""
    settings = Settings.resolve({"model": source, "threads": threads}, os.environ)
    team.use(settings.threads or machine.default_threads())
    folder = Path(destination).expanduser()
    progress = progress or StderrProgress()
    container, written = convert_model(
        settings.model, folder, experts, dense, settings.home_folder, progress, delete_source
    )
    size = sum((folder / file).stat().st_size for file in container.layout.files)
    return Converted(folder, container.manifest.precision, size, written)


class Engine:
    """A loaded model. Answers that are being read at the same time, by any threads, share their passes."""

    def __init__(
        self, settings: Settings, progress: Progress, announce: Callable[["Engine"], None] | None = None
    ) -> None:
        """`announce` is called once the plan is made, before any weights are loaded."""
        self._grammar = Grammar.from_file(settings.grammar) if settings.grammar else None
        rss_before = machine.rss_bytes()
        self.cluster = connected(settings, progress) if settings.cluster else None
        try:
            self._load(settings, progress, announce, rss_before)
        except BaseException:
            self._leave_cluster()
            raise

    def _load(
        self,
        settings: Settings,
        progress: Progress,
        announce: Callable[["Engine"], None] | None,
        rss_before: int,
    ) -> None:
        here = machine.Machine.probe()
        budget, self.numa = here.budget(settings.ram, progress), Numa.choose(settings.numa, here)
        team.use(settings.threads or here.default_threads)
        opened = open_model(settings, progress, lambda needs: plan_for(needs, budget, settings))
        store, config = opened.store, opened.model.config
        cluster, settings = self.cluster, tuned(settings, store, progress)
        check_share(store, bool(cluster))
        self.name, self.threads = settings.model, settings.threads or here.default_threads
        team.use(self.threads)
        self.numa.pin(team.helper_ids())
        self.store, self.folder, self.precision = store, store.folder, store.layout.precision
        self.vocab_size: int = config.vocab_size
        self._longest: int = config.max_position_embeddings
        self.synthetic = is_synthetic(self.folder)
        self._read_text_settings(opened.template)
        self._progress, self._noticed = progress, set[str]()

        gpus = find_gpus(opened.model, store.layout, settings, budget, progress)

        # A tokenizer takes tens of megabytes, as do drivers and a first start's compiling: all are measured.
        machine.return_free_memory()
        grown = max(0, machine.rss_bytes() - rss_before)
        in_transit = cluster.row_bytes(opened.model, store) if cluster else 0

        def planned(needs: Needs) -> Plan:
            return plan_for(replace(needs, row=needs.row + in_transit), budget, settings, grown)

        model, alone = plan_model(opened.model, store.layout, store, settings, planned)
        self._planned = plan_cards(model, store.layout, alone, gpus.cards, progress)
        self._batcher: Batcher | None = None
        if cluster:
            cluster.enlist(store, self.plan)
        if announce:
            announce(self)
        history = open_history(store, settings, progress)
        stakes = cluster.settle(store, self.plan, history.usage) if cluster else ()
        memory = assemble(store, self.plan, settings, self.numa, progress, self.vram, history, stakes)
        runner = Runner(model, memory, self.threads, progress, cluster.shared_out if cluster else None)
        if cluster:
            weakref.finalize(runner, cluster.close)
        self._batcher = batcher_for(runner, store, settings, progress)

    def _read_text_settings(self, template: Path | None) -> None:
        folder = self.folder
        self._tokenizer = Tokenizer(folder, self.vocab_size, template) if has_tokenizer(folder) else None
        generation = read_json(folder / "generation_config.json", optional=True)
        self.sampling = Sampling.recommended(generation)
        named = [content.get("eos_token_id") for content in (read_json(folder / CONFIG), generation)]
        named.append(self._tokenizer and self._tokenizer.stop_ids)
        ids = chain.from_iterable(entry if isinstance(entry, list) else [entry] for entry in named)
        self.stop_ids = frozenset(token for token in ids if type(token) is int)

    @property
    def batcher(self) -> Batcher:
        if self._batcher is None:
            raise ColiError("This engine is closed. Load the model again.")
        return self._batcher

    @property
    def vram(self) -> VramPlan:
        """What the GPUs hold. One that is lost leaves it."""
        return batcher.runner.memory.vram.plan if (batcher := self._batcher) else self._planned

    @property
    def plan(self) -> Plan:
        return batcher.runner.plan if (batcher := self._batcher) else self._planned.ram

    @property
    def runner(self) -> Runner:
        return self.batcher.runner

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ColiError(
                f"{self.name} has no {TOKENIZER}, so it can't read or write text. "
                "Copy that file from where the model came from, into the model's folder."
            )
        return self._tokenizer

    @cached_property
    def _constraints(self) -> "Constraints":
        from coli.grammar.constraint import Constraints

        return Constraints(self.tokenizer, self.vocab_size, self.stop_ids)

    @property
    def summary(self) -> str:
        """The model, its precision and its plan, in two lines, and one more for each GPU and each worker."""
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        name, numa = labelled(self.name, self.synthetic), f", {self.numa}" if self.numa else ""
        cards = "".join(f"\ngpu {share}" for share in self.vram.shares)
        others = cards + (self.cluster.summary if self.cluster else "")
        return f"{name}: {self.precision}; {threads}, {NATIVE.name}{numa}\nmemory {self.plan}{others}"

    @property
    def bytes_read(self) -> int:
        """From the model's weight files, since loading began; in a cluster, by all nodes."""
        return self.runner.reader.bytes_read + self.runner.cache.traffic.workers_bytes_read

    @property
    def nodes(self) -> list[dict[str, Any]]:
        """In a cluster, the figures of the driver and of each worker that it has now."""
        return self.cluster.members.figures(self.runner.reader.bytes_read) if self.cluster else []

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """The logits after each token: float32 [tokens, vocabulary]."""
        ids = self.checked_tokens(tokens)
        out, filled = np.empty((len(ids), self.vocab_size), np.float32), 0
        for rows in self.logits_in_parts(ids):
            out[filled : filled + len(rows)] = rows
            filled += len(rows)
        return out

    def logits_in_parts(self, tokens: Iterable[int], advance: Advance | None = None) -> Iterator[Rows]:
        """The same, a few rows at a time, so that they needn't all be in memory."""
        job = AllRows(self.checked_tokens(tokens))
        job.advance = advance
        with closing(self.batcher.results(job)) as blocks:
            for hidden in blocks:
                for first in range(0, len(hidden), LOGIT_ROWS):
                    yield self.runner.logits(hidden[first : first + LOGIT_ROWS])

    def remember(self, tokens: Iterable[int]) -> None:
        """Compute and keep the state of tokens that later prompts will begin with."""
        job = Reading(self.checked_tokens(tokens))
        job.lasting, job.progress = True, self._progress
        for _ in self.batcher.results(job):
            pass

    def chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        thinking: bool | None = None,
        effort: str | None = None,
        now: datetime | None = None,
        prefill: str = "",
        **options: Any,
    ) -> Answer:
        """Answer a conversation in OpenAI's form. The other options are those of `generate`.

        The answer continues `prefill`, which it doesn't repeat.
        """
        prompt = self.tokenizer.encode_chat(
            messages,
            tools=tools,
            thinking=thinking,
            effort=effort,
            now=now,
            tool_choice=options.get("tool_choice"),
            prefill=prefill,
        )
        for switch in self.tokenizer.ignored_switches(thinking, effort):
            if switch not in self._noticed:
                self._noticed.add(switch)
                self._progress.notice(f"{self.name} has no switch for {switch}, so that setting is ignored.")
        if thinking is False and self.tokenizer.may_think_anyway:
            options["reasoning_budget"] = 0
        return self.generate(prompt, tools=tools, **options)

    def generate(
        self,
        prompt: str | Iterable[int] | Done,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[Any, float] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        prompt_logprobs: bool = False,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        reasoning_budget: int | None = None,
        verbatim: bool = False,
        cancel: threading.Event | None = None,
    ) -> Answer:
        """Continue plain text, token ids, or an answer that was cut off.

        Its pieces come first, then one `Done`; with `verbatim`, reasoning is `Text` too. In plain text,
        markers are control tokens. `tools` are only for reading and enforcing calls: `chat` also lists them.
        Setting `cancel` ends the answer within a layer.
        """
        penalties = repetition_penalty, presence_penalty, frequency_penalty
        sampling = Sampling(temperature, top_k, top_p, min_p, seed, *penalties, logit_bias).over(
            self.sampling
        )
        check_number("max-tokens", max_tokens, 0, 2**62, whole=True)
        check_number("reasoning_budget", reasoning_budget, 0, 2**62, whole=True)
        check_number("logprobs", logprobs, 0, MAX_TOP, whole=True)
        use, tokenizer = ToolUse(tools, tool_choice, parallel_tool_calls), self.tokenizer
        asked, earlier = self._prompt_and_answer(prompt)
        choose: Choose = Sampler(sampling, tokenizer.padding_rows, asked, earlier, self.vocab_size)
        if reasoning_budget is not None:
            choose = within_budget(choose, reasoning_budget, tokenizer, asked, earlier)
        if use.tools and not use.allowed:
            choose = without_calls(choose, tokenizer, asked, earlier)
        constraint = self._constraint(self._grammar if grammar is None else grammar, use, asked, earlier)
        rules = Rules(choose, self.stop_ids, max_tokens, constraint, logprobs, prompt_logprobs)
        job = Generation(asked + earlier, self.plan.ctx, rules, cancel)
        job.lasting, job.progress = True, self._progress
        return Answer(
            self.batcher, job, Wording(tokenizer, asked, earlier, stop, use, verbatim), self.synthetic
        )

    def _prompt_and_answer(self, prompt: str | Iterable[int] | Done) -> tuple[list[int], list[int]]:
        answered = 0
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode_raw(prompt)
        elif isinstance(prompt, Done):
            answered, prompt = len(prompt.tokens), prompt.prompt + prompt.tokens
        if not (ids := self.checked_tokens(prompt)):
            raise ColiError("The prompt is empty. Give some text to continue.")
        return ids[: len(ids) - answered], ids[len(ids) - answered :]

    def _constraint(
        self, grammar: Grammar | None, use: ToolUse, prompt: list[int], earlier: list[int]
    ) -> Constraint | None:
        if not isinstance(grammar, Grammar | None):
            raise ColiError("grammar is no Grammar. Make one with coli.Grammar.gbnf, .json_schema or .regex.")
        if use.allowed or grammar:
            from coli.grammar.calls import with_calls

            grammar = with_calls(grammar, use, self.tokenizer, prompt)
        return self._constraints.start(grammar, prompt, earlier) if grammar else None

    def answer(self, request: Mapping[str, Any]) -> Answer:
        """`chat` with these arguments if they have `messages`, and else `generate`."""
        return self.chat(**request) if "messages" in request else self.generate(**request)

    def batch(
        self, requests: Iterable[tuple[Key, Mapping[str, Any]]]
    ) -> Generator[tuple[Key, Done | ColiError], None, None]:
        """Answer many at once. Each key comes back when its answer ends, or with what is wrong with it."""
        return outcomes(self.batcher, ((key, self.patient_answer(request)) for key, request in requests))

    def patient_answer(self, request: Mapping[str, Any]) -> Answer | ColiError:
        """One of a batch, of which only the end matters."""
        try:
            made = self.answer(request)
        except ColiError as error:
            return error
        made.job.patient, made.job.lasting, made.job.progress = True, False, Progress()
        return made

    def way_to_fit(self, tokens: int) -> str:
        """How to get a context of so many tokens, as the end of a sentence."""
        return (
            "raise --ctx" if tokens <= self._longest else f"use a model with a limit over {self._longest:,}"
        )

    def checked_tokens(self, tokens: Iterable[int]) -> list[int]:
        """The tokens as a list, if they are this model's and fit the context."""
        counted = self.plan.ctx + 200_000  # enough to say how long it is, and still quick
        ids = list(islice(tokens, counted + 1))
        if len(ids) > self.plan.ctx:
            length = f"over {counted:,}" if len(ids) > counted else f"{len(ids):,}"
            raise ContextOverflow(
                f"The prompt has {length} tokens, but the context holds {self.plan.ctx:,}. "
                f"Shorten it, or {self.way_to_fit(len(ids))}.",
                len(ids),
                self.plan.ctx,
            )
        for token in ids:
            if not (isinstance(token, Integral) and 0 <= token < self.vocab_size):
                raise ColiError(
                    f"{token!r} is not a token of this model. "
                    f"Give a prompt of ids from 0 to {self.vocab_size - 1:,}."
                )
        return [int(token) for token in ids]

    def close(self) -> None:
        """Close the files and free the memory."""
        batcher, self._batcher = self._batcher, None
        try:
            if batcher:
                batcher.close()
        finally:
            self._leave_cluster()

    def _leave_cluster(self) -> None:
        if self.cluster:
            self.cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
