"""What a kill would leave on disk, at every moment of a piece of work."""

import sys
import threading
from contextlib import suppress

_WRITES = {"open", "write", "flush", "close", "replace", "unlink", "mkdir"}
_SQL = {"execute", "executemany", "executescript", "commit"}


def leftovers(folder, work, parent):
    """Copies of the folder, one for each state that it has before or after any call that can write.

    A killed process leaves just what others could read at that moment: its buffers die with it.
    Threads that the work starts are watched too.
    """
    states, watched, looking = {}, _WRITES | _SQL, threading.Lock()

    def look(_frame, event, function):
        if event in ("c_call", "c_return") and function.__name__ in watched:
            with looking, suppress(FileNotFoundError):  # another thread moved it, and looks next
                paths = sorted(path for path in folder.rglob("*") if path.is_file())
                states[tuple((path.relative_to(folder), path.read_bytes()) for path in paths)] = None

    threading.setprofile(look)
    sys.setprofile(look)
    try:
        work()
    finally:
        watched = ()  # for threads that outlast the work
        sys.setprofile(None)
        threading.setprofile(None)
    with looking:
        return [_folder_of(files, parent / f"killed-{n}") for n, files in enumerate(states) if files]


def _folder_of(files, folder):
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
