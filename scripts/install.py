"""Fills .venv for `scripts/python`. Several may run at once, and one that was cut off can run again."""

import fcntl
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def fail(message: str) -> None:
    print(f"coli: {message}", file=sys.stderr)
    sys.exit(2)


def attempt(*command: str | Path) -> str | None:
    """The end of the command's output, if it fails."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return "\n".join(result.stdout.strip().splitlines()[-8:]) if result.returncode else None


def install(purpose: str) -> None:
    print(f"Installing what coli needs to {purpose}, into {VENV}. This happens once.", file=sys.stderr)
    usable = PYTHON.exists() and attempt(PYTHON, "-m", "pip", "--version") is None
    if not usable and (output := attempt(sys.executable, "-m", "venv", "--clear", VENV)) is not None:
        fail(f"Python can't make an environment. On Debian or Ubuntu, install python3-venv.\n{output}")
    project = f"{ROOT}[test]" if purpose == "test" else ROOT
    options = "--quiet", "--no-compile", "--editable"  # most of the installed files are never imported
    if (output := attempt(PYTHON, "-m", "pip", "install", *options, project)) is not None:
        fail(f"pip failed. Check the connection and the free disk space, and run this again.\n{output}")


def main(purpose: str, stamp: str) -> None:
    ready = VENV / f"ready-to-{purpose}"
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (PYTHON.exists() and ready.exists() and ready.read_text() == stamp):
            install(purpose)
            for covered in {"run", purpose}:
                (VENV / f"ready-to-{covered}").write_text(stamp)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
