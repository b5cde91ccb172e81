"""Checks of what a model's files hold."""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from coli.checkpoint.hf.blobs import published_sha256, require_as_published
from coli.checkpoint.store import Extent
from coli.engine.loader.opening import text_settings_of
from coli.engine.loader.text_settings import TextSettings
from coli.memory.files import CHUNK
from coli.memory.reader import Reader
from coli.tools.doctor.context import Context
from coli.tools.doctor.findings import Finding, Level, failure_from, from_message, ok
from coli.utils.errors import ColiError
from coli.utils.units import format_size


def files(context: Context) -> Iterator[Finding]:
    yield from context.model.findings


def checksums(context: Context) -> Iterator[Finding]:
    if not (context.deep and context.model.files):
        return
    pieces = {path: records or _pieces(path) for path, records in context.model.files.items()}
    total = sum(piece.size for file in pieces.values() for piece in file)
    errors = _read_through(context, pieces, total)
    yield from map(failure_from, errors)
    if errors:
        return
    if all(context.model.files.values()):
        records = sum(map(len, pieces.values()))
        yield ok(f"{records:,} records in {len(pieces)} files ({format_size(total)}) match their checksums.")
    elif all(records or published_sha256(path) for path, records in context.model.files.items()):
        yield ok(f"{len(pieces)} files ({format_size(total)}) match their checksums, or the hub's.")
    else:
        yield ok(
            f"All {format_size(total)} can be read. These files have no checksums to tell wrong bytes by."
        )


def _pieces(path: Path) -> list[Extent]:
    size = path.stat().st_size
    return [Extent(path, at, min(CHUNK, size - at)) for at in range(0, size, CHUNK)]


def _read_through(context: Context, pieces: dict[Path, list[Extent]], total: int) -> list[ColiError]:
    """The first error of each file that has one."""
    showing, leaving = threading.Lock(), threading.Event()

    def read_file(path: Path) -> ColiError | None:
        left, records = sum(piece.size for piece in pieces[path]), context.model.files[path]
        digest = hashlib.sha256() if published_sha256(path) and not records else None
        try:
            with closing(Reader(context.model.remedy, context.settings.direct_io)) as reader:
                for piece in pieces[path]:
                    if leaving.is_set():
                        return None
                    if records:
                        reader.verify(piece)
                    else:
                        data = reader.borrow(piece)
                        if digest:
                            digest.update(data.data)
                    left -= piece.size
                    with showing:
                        advance(piece.size)
            if digest:
                require_as_published(path, digest.hexdigest())
        except ColiError as error:
            with showing:
                advance(left)
            return error
        return None

    with (
        context.progress.task("Reading every record", total) as advance,
        ThreadPoolExecutor(context.read_threads) as pool,
    ):
        try:
            return [error for error in pool.map(read_file, pieces) if error]
        finally:
            leaving.set()  # so that Ctrl-C doesn't wait for whole files


def tokenizer(context: Context) -> Iterator[Finding]:
    model, name = context.model, context.settings.model
    if model.family and model.folder:
        text = TextSettings.of_folder(model.folder, name, model.family.config.vocab_size, model.template)
    elif model.family and model.store:
        text = text_settings_of(model.store, name, model.family.config.vocab_size)
    else:
        return
    if isinstance(text.found, str):
        yield from_message(Level.WARNING, text.found)
        return
    context.tokenizer = text.found
    try:
        list(context.tokenizer.encode_chat([{"role": "user", "content": "Hello"}]))
        if context.tokenizer.renderer:
            context.tokenizer.renderer.check()
    except ColiError as error:  # plain text still works
        yield from_message(Level.WARNING, str(error))
    else:
        yield ok("The tokenizer loads, and the chat template renders a message.")
