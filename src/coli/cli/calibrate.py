"""`coli calibrate`: which weights matter most on a text."""

from dataclasses import replace
from typing import Annotated

from typer import Argument

from coli.cli.inputs import read_input
from coli.cli.options import AsJson, with_settings
from coli.cli.output import print_json, start_engine
from coli.settings import Settings
from coli.terminal import note


@with_settings
def calibrate(
    file: Annotated[str, Argument(help="A text file like those that the model will meet; - is the pipe.")],
    dest: Annotated[str, Argument(help="The file to write, for `coli convert --importance`.")],
    *,
    as_json: AsJson = False,
    settings: Settings,
) -> None:
    """Measure which weights matter most on a text."""
    text = read_input(file)
    from coli import calibration

    with start_engine(replace(settings, device="cpu", cluster=None, draft=0)) as engine:
        tokens = calibration.calibrate(engine, text, dest)
    if as_json:
        print_json({"file": dest, "calibrated_tokens": tokens})
    note(f"{dest}: measured on {tokens:,} tokens")
