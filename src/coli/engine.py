"""`load`, `convert` and `Engine`: the public Python API, which the commands use too."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from coli.assembly import assemble
from coli.chat.messages import Messages, Tools
from coli.chat.stream import AnswerStream
from coli.chat.tokenizer import TOKENIZER, Tokenizer
from coli.checkpoint.files import read_json
from coli.checkpoint.precision import Precision
from coli.checkpoint.published import CONFIG, is_synthetic
from coli.decoding.events import Done, Event
from coli.decoding.generation import Generation
from coli.decoding.runner import Runner
from coli.decoding.sampler import Sampler, Sampling
from coli.errors import ColiError, ContextOverflow, check_number
from coli.kernels.team import team
from coli.library import open_model, plan_model
from coli.memory import machine
from coli.memory.needs import Needs
from coli.memory.numa import Numa
from coli.memory.plan import Plan, make_plan
from coli.profiles import tuned
from coli.progress import Progress, StderrProgress
from coli.settings import Settings
from coli.sources import convert_model

INTERPRETER_BYTES = 150_000_000  # Python with coli's libraries imported, and room for small objects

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


def plan_for(needs: Needs, budget: int, settings: Settings, grown: int = 0) -> Plan:
    """`grown` is what the kernels, the tokenizer and the model's tables have added to the process."""
    needs = replace(needs, runtime=needs.runtime + INTERPRETER_BYTES + grown)
    return make_plan(needs, budget, settings.expert_cache, settings.ctx)


class Engine:
    """A loaded model. Threads may share one: their passes take turns."""

    def __init__(
        self, settings: Settings, progress: Progress, announce: Callable[["Engine"], None] | None = None
    ) -> None:
        """`announce` is called once the plan is made, before any weights are loaded."""
        rss_before = machine.rss_bytes()
        here = machine.Machine.probe()
        budget, self.numa = here.budget(settings.ram, progress), Numa.choose(settings.numa, here)
        team.use(settings.threads or here.default_threads)
        opened = open_model(settings, progress, lambda needs: plan_for(needs, budget, settings))
        store, config = opened.store, opened.model.config
        settings = tuned(settings, store, progress)
        self.name, self.threads = settings.model, settings.threads or here.default_threads
        team.use(self.threads)
        self.numa.pin(team.helper_ids())
        self.store, self.folder, self.precision = store, store.folder, store.layout.precision
        self.vocab_size: int = config.vocab_size
        self._longest: int = config.max_position_embeddings
        self.synthetic = is_synthetic(self.folder)
        self._read_text_settings(opened.template)
        self._progress, self._noticed = progress, set[str]()

        # A tokenizer takes tens of megabytes, and so does a first start's compiling: both are measured.
        machine.return_free_memory()
        grown = max(0, machine.rss_bytes() - rss_before)
        model, self.plan = plan_model(
            opened.model, store.layout, store, settings, lambda n: plan_for(n, budget, settings, grown)
        )
        if announce:
            announce(self)
        memory = assemble(store, self.plan, settings, self.numa, progress)
        self._runner: Runner | None = Runner(model, memory, self.threads, progress)

    def _read_text_settings(self, template: Path | None) -> None:
        folder = self.folder
        self._tokenizer = (
            Tokenizer(folder, self.vocab_size, template) if (folder / TOKENIZER).exists() else None
        )
        generation = read_json(folder / "generation_config.json", optional=True)
        self.sampling = Sampling.recommended(generation)
        named = [content.get("eos_token_id") for content in (read_json(folder / CONFIG), generation)]
        named.append(self._tokenizer and self._tokenizer.stop_ids)
        ids = chain.from_iterable(entry if isinstance(entry, list) else [entry] for entry in named)
        self.stop_ids = frozenset(token for token in ids if type(token) is int)

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise ColiError("This engine is closed. Load the model again.")
        return self._runner

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ColiError(
                f"{self.name} has no {TOKENIZER}, so it can't read or write text. "
                "Copy that file from where the model came from, into the model's folder."
            )
        return self._tokenizer

    @property
    def bytes_read(self) -> int:
        """From the model's weight files, since loading began."""
        return self.runner.reader.bytes_read

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """The logits after each token: float32 [tokens, vocabulary]."""
        ids = self.checked_tokens(tokens)
        out, filled = np.empty((len(ids), self.vocab_size), np.float32), 0
        for rows in self.runner.all_logits(ids):
            out[filled : filled + len(rows)] = rows
            filled += len(rows)
        return out

    def chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        thinking: bool | None = None,
        effort: str | None = None,
        **options: Any,
    ) -> Iterator[Event]:
        """Answer a conversation in OpenAI's form. The other options are those of `generate`."""
        prompt = self.tokenizer.encode_chat(messages, tools=tools, thinking=thinking, effort=effort)
        for switch in self.tokenizer.ignored_switches(thinking, effort):
            if switch not in self._noticed:
                self._noticed.add(switch)
                self._progress.notice(f"{self.name} has no switch for {switch}, so that setting is ignored.")
        return self.generate(prompt, **options)

    def generate(
        self,
        prompt: str | Iterable[int] | Done,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        max_tokens: int | None = None,
        cancel: threading.Event | None = None,
    ) -> Iterator[Event]:
        """Continue plain text, token ids, or an answer that was cut off.

        `Reasoning` and `Text` events come first, then one `Done`. In plain text, markers are control tokens.
        Setting `cancel` ends the answer within a layer.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, seed).over(self.sampling)
        check_number("max-tokens", max_tokens, 0, 2**62, whole=True)
        earlier: list[int] = []
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode_raw(prompt)
        elif isinstance(prompt, Done):
            earlier, prompt = prompt.tokens, prompt.prompt + prompt.tokens
        ids = self.checked_tokens(prompt)
        if not ids:
            raise ColiError("The prompt is empty. Give some text to continue.")
        sampler = Sampler(sampling, self.tokenizer.padding_rows)
        generation = Generation(self.runner, ids, sampler, self.stop_ids, max_tokens, cancel, self.synthetic)
        return self._events(generation, earlier)

    def _events(self, generation: Generation, earlier: list[int]) -> Iterator[Event]:
        prompt = generation.prompt[: len(generation.prompt) - len(earlier)]
        stream, tokens = AnswerStream(self.tokenizer, prompt, earlier), list(earlier)
        with closing(generation.run()) as generated:
            for token in generated:
                tokens.append(token)
                if event := stream.add(token):
                    yield event
        if event := stream.flush(final=generation.reason == "stop"):
            yield event
        yield Done(generation.reason, stream.answer, tokens, generation.stats, prompt, stream.reasoning)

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
                f"Shorten it, or {self.way_to_fit(len(ids))}."
            )
        for token in ids:
            if not (isinstance(token, Integral) and 0 <= token < self.vocab_size):
                raise ColiError(
                    f"{token!r} is not a token of this model. Give ids from 0 to {self.vocab_size - 1:,}."
                )
        return [int(token) for token in ids]

    def close(self) -> None:
        """Close the files and free the memory."""
        if self._runner:
            self._runner.close()
            self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
