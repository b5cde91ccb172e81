"""The `coli` command. Each command imports the engine only when it runs, so that help is instant."""

import gc
import os
import sys
from typing import NoReturn

import typer

from coli.cli.batch import batch
from coli.cli.bench import bench
from coli.cli.cache import cache
from coli.cli.certificate import certificate
from coli.cli.chat import chat
from coli.cli.convert import convert
from coli.cli.doctor import doctor
from coli.cli.mirror import mirror
from coli.cli.plan import plan
from coli.cli.replay import replay
from coli.cli.run import run
from coli.cli.score import score
from coli.cli.serve import serve, web
from coli.cli.share import share
from coli.cli.synth import synth
from coli.cli.tune import tune
from coli.errors import ColiError
from coli.terminal import note

app = typer.Typer(
    help="Run Mixture-of-Experts models larger than your RAM, with experts streamed from disk.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)
for command in (
    run,
    chat,
    serve,
    web,
    batch,
    score,
    plan,
    doctor,
    tune,
    bench,
    convert,
    synth,
    mirror,
    share,
    certificate,
    replay,
    cache,
):
    app.command()(command)


def main() -> None:
    gc.set_threshold(100_000)  # collecting during the imports would delay the first token by a tenth
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="coli")
    except ColiError as error:
        _fail(str(error))
    except MemoryError:
        _fail("The system ran out of memory. Close other programs, or lower --ram.")
    except OSError as error:
        # If stdout is what failed, Python would flush it on exit and fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        what = error.filename or "Input or output failed"
        _fail(f"{what}: {error.strerror or error}. Check the drive, its free space and the permissions.")


def _fail(message: str) -> NoReturn:
    note(f"coli: {message}")
    sys.exit(2)
