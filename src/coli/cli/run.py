"""`coli run`: one prompt, one answer."""

import select
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Argument, Exit, Option

from coli.cli.inputs import STDIN, read_input
from coli.cli.options import AsJson, System, with_generation, with_settings
from coli.cli.output import follow, interruptible, print_json, start_engine
from coli.errors import ColiError
from coli.settings import Settings
from coli.terminal import note


@with_generation
@with_settings
def run(
    prompt: Annotated[
        str | None, Argument(help="What to ask. Text from --file or a pipe follows it.")
    ] = None,
    *,
    file: Annotated[
        str | None, Option("--file", "-f", metavar="FILE", help="Read the prompt here; - is the pipe.")
    ] = None,
    system: System = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the text as it is, without the chat template.")
    ] = False,
    as_json: AsJson = False,
    settings: Settings,
    generation: dict[str, Any],
) -> None:
    """Answer a prompt, given as an argument, a file or a pipe."""
    if raw and system is not None:
        raise ColiError("--raw uses no chat template, so --system has no place. Drop one of them.")
    piped = sys.stdin is not None and not sys.stdin.isatty()
    if file is None and (prompt == STDIN or (prompt is None and piped)):
        prompt, file = None, STDIN
    parts = [prompt or "", "" if file is None else read_input(file)]
    if not "".join(parts).strip():
        raise ColiError('The prompt is empty. Try: coli run "Why is the sky blue?"')

    with start_engine(settings) as engine:
        if piped and file is None:
            parts.append(_text_beside_prompt())
        text = "\n\n".join(part if raw else part.strip("\n") for part in parts if part.strip())
        messages = [{"role": "system", "content": system}] if system is not None else []
        with interruptible() as cancel:
            if raw:
                events = engine.generate(text, cancel=cancel, **generation)
            else:
                events = engine.chat(
                    [*messages, {"role": "user", "content": text}], cancel=cancel, **generation
                )
            done = follow(events, show=not as_json)
        stats = replace(done.stats, bytes_read=engine.bytes_read)
    if as_json:
        print_json(
            {"text": done.answer, "tokens": done.tokens, "reason": done.reason, "stats": asdict(stats)}
        )
    if done.reason == "context":
        note(f"The answer was cut off: it filled the context of {engine.plan.ctx:,} tokens. Raise --ctx.")
    note(str(stats))
    if done.reason == "cancelled":
        raise Exit(130)


def _text_beside_prompt() -> str:
    # Scripts often leave a pipe open that nobody writes to, and waiting for it would hang them.
    if select.select([sys.stdin], [], [], 0)[0]:
        return read_input(STDIN)
    note("Nothing has come through the pipe, so it is left out. To wait for it, add `--file -`.")
    return ""
