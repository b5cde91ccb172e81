"""`coli chat`: a conversation at the terminal."""

import sys
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from coli.cli.completion import conversations
from coli.cli.lines import piped_lines, typed_lines
from coli.cli.options import Effort, System, Thinking, with_generation, with_settings
from coli.cli.output import follow, interruptible, start_engine
from coli.decoding.events import Done, Stats
from coli.errors import ColiError, ContextOverflow
from coli.progress import StderrProgress
from coli.settings import Settings
from coli.terminal import note

if TYPE_CHECKING:
    from coli.conversations import Conversations, Transcript, Turn
    from coli.engine import Engine

HELP = (
    ":reset starts anew, :more continues a cut-off answer, :q quits. "
    "Ctrl-C ends an answer; Alt-Enter adds a line."
)
_SHOWN_TURNS, _SHOWN_CHARACTERS = 2, 1500


@with_generation
@with_settings
def chat(
    *,
    system: System = None,
    thinking: Thinking = None,
    effort: Effort = None,
    resume: Annotated[bool, Option("--resume", help="Reopen this model's latest conversation.")] = False,
    reopen: Annotated[
        str | None,
        Option(
            "--conversation",
            metavar="ID",
            help="Reopen this one; `coli cache` lists them.",
            autocompletion=conversations,
        ),
    ] = None,
    private: Annotated[bool, Option("--no-save", help="Write nothing about this chat to disk.")] = False,
    settings: Settings,
    generation: dict[str, Any],
) -> None:
    """Talk with a model."""
    from coli.conversations import Conversations, Transcript

    switches: dict[str, Any] = {"thinking": thinking, "effort": effort}
    typed, failed = sys.stdin.isatty(), False
    if private:  # which experts were used says something about what was asked
        settings = replace(
            settings, save_state=False, history="off" if settings.history == "off" else "frozen"
        )
    store = Conversations(settings.home_folder, StderrProgress(), writable=not private)
    earlier = None if reopen is None else store.open(reopen)
    with start_engine(settings, switches) as engine:
        transcript = Transcript(engine.name, engine.store.revision, system, **switches)
        if resume and not (earlier := earlier or store.latest(transcript.model, transcript.revision)):
            note(f"There is no saved conversation with {engine.name}, so this is a new one.")
        if earlier:
            transcript = _continued(earlier, transcript)
            _recall(transcript)
        conversation = Conversation(engine, store, transcript, generation, settings.save_state)
        note(HELP)
        for line in typed_lines(None if private else settings.home_folder) if typed else piped_lines():
            if line.strip() in (":q", ":quit"):
                break
            try:
                conversation.handle(line)
            except ColiError as error:
                kept = " The conversation is kept; :reset starts anew." * isinstance(error, ContextOverflow)
                note(f"coli: {error}{kept}")
                failed = True
            except KeyboardInterrupt:
                note("Interrupted. The conversation is as it was before this message.")
        conversation.leave()
    if failed and not typed:  # a script has no other way to notice
        raise Exit(2)


def _continued(earlier: "Transcript", wanted: "Transcript") -> "Transcript":
    """The earlier conversation, with this model, and with any system message or switches that are given."""
    if earlier.revision != wanted.revision:  # a cut-off answer's tokens may mean something else now
        note(f"Conversation {earlier.id} was with other weights, of {earlier.model}. This goes on in a copy.")
        turns = tuple(replace(turn, prompt=[], tokens=[]) for turn in earlier.turns)
        earlier = replace(earlier.forked(), turns=turns)
    if wanted.system is not None:
        earlier = replace(earlier, system=wanted.system)
    if (wanted.thinking, wanted.effort) != (None, None):  # together, since each can rule the other out
        earlier = replace(earlier, thinking=wanted.thinking, effort=wanted.effort)
    return replace(earlier, model=wanted.model, revision=wanted.revision)


def _recall(transcript: "Transcript") -> None:
    def ending(text: str) -> str:
        return text if len(text) <= _SHOWN_CHARACTERS else "..." + text[-_SHOWN_CHARACTERS:]

    turns = transcript.turns
    note(f"Conversation {transcript.id} goes on after {len(turns)} turn{'s' * (len(turns) != 1)}.")
    for turn in turns[-_SHOWN_TURNS:]:
        note(f"> {ending(turn.question)}\n{ending(turn.answer)}")
    if turns and turns[-1].prompt:
        note("That answer was cut off; :more continues.")


class Conversation:
    def __init__(
        self,
        engine: "Engine",
        store: "Conversations",
        transcript: "Transcript",
        generation: dict[str, Any],
        saves_state: bool,
    ) -> None:
        self._engine, self._store, self._transcript = engine, store, transcript
        self._generation, self._saves_state = generation, saves_state
        self._computed: list[int] = []  # the last prompt and answer, whose state the engine has saved

    def handle(self, line: str) -> None:
        command, turns = line.strip(), self._transcript.turns
        if command == ":reset":
            self.leave()
            self._transcript = self._transcript.anew()
            note("Started anew.")
        elif command == ":more" and turns and turns[-1].prompt:
            self._answer(turns[-1].question, turns[-1])
        elif command == ":more":
            note("There is no cut-off answer to continue.")
        elif command.startswith(":") and command[1:].isalpha() and len(command) > 2:
            note(HELP if command == ":help" else f"There is no command {command}. {HELP}")
        elif command:
            self._answer(line, None)

    def leave(self) -> None:
        """Save the state that the next prompt will begin with, if that isn't what was generated.

        An answer's text can tokenise differently, and some templates drop the reasoning.
        """
        computed, self._computed = self._computed, []
        if not (computed and self._saves_state):
            return
        with suppress(ColiError, KeyboardInterrupt):  # it only spares a later chat some time
            encode = self._engine.tokenizer.encode_chat
            one, other = (encode(self._messages(question), **self._switches) for question in ("a", "?"))
            opening = [
                a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
            ]
            if opening[: len(computed)] != computed:
                self._engine.remember(opening)

    def _messages(self, question: str) -> list[dict[str, str]]:
        return [*self._transcript.messages, {"role": "user", "content": question}]

    @property
    def _switches(self) -> dict[str, Any]:
        own = self._transcript
        return {"thinking": own.thinking, "effort": own.effort, "now": datetime.fromisoformat(own.started)}

    def _answer(self, question: str, begun: "Turn | None") -> None:
        from coli.conversations import Turn

        engine = self._engine
        with interruptible() as cancel:
            options = {**self._generation, "cancel": cancel}
            if begun:
                done = follow(engine.generate(_as_done(begun), **options))
            else:
                done = follow(engine.chat(self._messages(question), **self._switches, **options))
            turn = Turn(question, done.answer, done.reasoning)
            if cut_off := done.reason in ("length", "cancelled"):
                turn = replace(turn, prompt=done.prompt, tokens=done.tokens)
            self._transcript = self._store.save(self._transcript.then(turn, replacing_last=bool(begun)))
        # Whoever interrupts a prompt doesn't want to wait for it on leaving.
        self._computed = done.prompt + done.tokens if done.tokens else []
        if done.reason == "context":
            more = engine.way_to_fit(engine.plan.ctx + 1)
            note(f"The conversation has filled the context. :reset starts anew; for more, {more}.")
        note(f"{done.stats}{' | cut off, :more continues' * cut_off}")


def _as_done(turn: "Turn") -> Done:
    no_figures = Stats(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, {})
    return Done("length", turn.answer, turn.tokens, no_figures, turn.prompt, turn.reasoning)
