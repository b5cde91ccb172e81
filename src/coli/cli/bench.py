"""`coli bench`: speed on random tokens."""

from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from coli.cli.options import AsJson, with_settings
from coli.cli.output import print_json, start_engine
from coli.settings import Settings


@with_settings
def bench(
    *,
    prompt: Annotated[int, Option("-p", "--prompt-tokens", min=0, help="Tokens in the prompt run.")] = 512,
    decode: Annotated[int, Option("-n", "--decode-tokens", min=0, help="Tokens in the decode run.")] = 128,
    seed: Annotated[int, Option("--seed", min=0, help="Chooses the random tokens.")] = 0,
    as_json: AsJson = False,
    settings: Settings,
) -> None:
    """Measure prompt and decode speed on random tokens."""
    from coli import benchmark

    with start_engine(replace(settings, draft=settings.draft or 0)) as engine:
        stats = benchmark.bench(engine, prompt, decode, seed, drafts=bool(settings.draft))
    if as_json:
        print_json(asdict(stats))
    else:
        print(stats, flush=True)
