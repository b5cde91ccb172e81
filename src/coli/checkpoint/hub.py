"""A model on the Hugging Face hub. What is fetched whole goes into the hub client's own cache."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from coli.checkpoint import download
from coli.checkpoint.container import MANIFEST
from coli.checkpoint.files import require_space
from coli.checkpoint.published import (
    COMPANIONS,
    CONFIG,
    INDEX,
    SINGLE_FILE,
    Checkpoint,
    require_safetensors,
    weight_files,
)
from coli.errors import ColiError
from coli.progress import Advance, Progress
from coli.units import format_duration, format_size

_Result = TypeVar("_Result")


class Repository:
    """One revision of a model: its small files, fetched at once, and its weights on request."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        progress: Progress | None = None,
        patient: bool = True,
        unused: Callable[[Path], tuple[str, ...]] = lambda _folder: (),
    ) -> None:
        """Unless `patient`, trouble is given seconds to pass, not minutes.

        `unused` tells from the small files which tensors need not be fetched.
        """
        self._unused_in = unused
        self.name, self._progress, self._patient = name, progress or Progress(), patient
        with self._explained():
            small, quiet = [*COMPANIONS, INDEX, MANIFEST], _reporting(None)
            fetch = partial(hub.snapshot_download, revision=revision, allow_patterns=small, tqdm_class=quiet)
            self.folder = Path(self._patiently(lambda: fetch(name)))
            self.revision = self.folder.name
            listing = self._patiently(self._listing)
        self._names = [file for file in listing if "/" not in file]
        require_safetensors(name, listing)
        if CONFIG not in self._names:
            raise ColiError(f"{name} has no {CONFIG}. Give the hub id of a whole model.")

    @cached_property
    def _unused(self) -> tuple[str, ...]:
        return self._unused_in(self.folder)

    def _listing(self) -> list[str]:
        try:
            return hub.list_repo_files(self.name, revision=self.revision)
        except (OSError, httpx.HTTPError):  # offline, where the cache may still have everything
            names = [path.name for path in self.folder.iterdir()]
            listed = {INDEX, SINGLE_FILE} & set(names)  # otherwise nothing says which files are still to come
            if not listed or not set(weight_files(self.folder, names, self._unused)) <= set(names):
                raise
            return names

    def _patiently(self, request: Callable[[], _Result]) -> _Result:
        """Wait out a busy hub. With no connection at all, the user should know at once."""
        for failures in range(1, download.TRIES if self._patient else 1):
            try:
                return request()
            except (OSError, httpx.HTTPError) as error:
                if not download.is_busy(response := download.response_of(error)):
                    raise
                if (wait := download.seconds_to_wait(failures, response)) > download.SILENT_WAIT:
                    reason = download.reason_of(error)
                    self._progress.notice(f"The hub is busy ({reason}). Next try in {format_duration(wait)}.")
                time.sleep(wait)
        return request()

    @property
    def is_container(self) -> bool:
        """coli's or colibri's. Either runs where it lies, so it is fetched whole."""
        colibris = INDEX not in self._names and any(fnmatch(n, "out-*.safetensors") for n in self._names)
        return MANIFEST in self._names or colibris

    def checkpoint(self) -> Checkpoint:
        """It reads the shards that the cache has from there, and the others by range requests."""
        remote = download.RangeReader(self.name, self.revision, self._names, self._progress, self._patient)
        return Checkpoint(self.folder, self.name, self.revision, remote, self._unused)

    def fetch_weights(self, beside: int = 0) -> None:
        """Their drive must also have room for `beside` bytes."""
        needed = weight_files(self.folder, self._names, self._unused)
        files = [file for file in needed if not (self.folder / file).exists()]
        fetch = partial(hub.hf_hub_download, self.name, revision=self.revision)
        with self._explained():
            plans: list[Any] = [self._patiently(partial(fetch, file, dry_run=True)) for file in files]
            total = sum(plan.file_size or 0 for plan in plans if plan.will_download)
            require_space(
                self.folder,
                total and total + beside,
                f"Downloading {self.name}",
                "set HF_HOME to another drive",
            )
            if total:
                self._progress.notice(f"{self.name} needs {format_size(total)} of disk in {self.folder}.")
            with self._progress.task(f"Downloading {self.name} ({format_size(total)})", total) as advance:
                for file in files:
                    self._patiently(partial(fetch, file, tqdm_class=_reporting(advance)))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
            raise ColiError(self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        status = getattr(download.response_of(error), "status_code", None)
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"The hub no longer has the revision of {self.name} that this conversion began with. "
                "Delete the conversion's folder, and start again."
            )
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on its hub page, then run `hf auth login`."
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return (
                f"{self.name} is not a folder here, and the hub has no such model for you. "
                "Check the spelling; for a private model, run `hf auth login`."
            )
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return f"Can't store {self.name} in the hub cache ({error}). Free some space, or set HF_HOME."
        reason = download.reason_of(error)
        return (
            f"{self.name} is not a folder here, and fetching it from the hub failed ({reason}). "
            "Check the connection and try again, or give a model's folder."
        )


def _reporting(advance: Advance | None) -> Any:
    """A stand-in for the hub client's progress bar, which reports to ours."""

    class Reporter(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if advance and n:
                advance(n)

    return Reporter
