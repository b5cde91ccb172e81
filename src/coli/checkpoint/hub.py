"""Fetching a model from the Hugging Face hub, into the hub client's own cache."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from coli.checkpoint.container import MANIFEST
from coli.checkpoint.files import require_space
from coli.checkpoint.published import COMPANIONS, CONFIG, INDEX, require_safetensors, weight_files
from coli.errors import ColiError
from coli.progress import Advance, Progress
from coli.units import format_size


class Repository:
    """A model's small files, fetched at once, and its weights on request."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._explained():
            small = [*COMPANIONS, INDEX, MANIFEST]
            self.folder = Path(hub.snapshot_download(name, allow_patterns=small, tqdm_class=_reporting(None)))
            self.revision = self.folder.name
            try:
                listing = hub.list_repo_files(name, revision=self.revision)
            except (OSError, httpx.HTTPError):  # offline, where the cache may still have everything
                if not any(self.folder.glob("*.safetensors")):
                    raise
                listing = [path.name for path in self.folder.iterdir()]
        self._names = [file for file in listing if "/" not in file]
        require_safetensors(name, listing)
        if CONFIG not in self._names:
            raise ColiError(f"{name} has no {CONFIG}. Give the hub id of a whole model.")

    def fetch_weights(self, progress: Progress) -> None:
        files = [file for file in weight_files(self.folder, self._names) if not (self.folder / file).exists()]
        with self._explained():
            plans = [hub.hf_hub_download(self.name, f, revision=self.revision, dry_run=True) for f in files]
            total = sum(plan.file_size or 0 for plan in plans if plan.will_download)
            require_space(self.folder, total, f"Downloading {self.name}", "set HF_HOME to another drive")
            with progress.task(f"Downloading {self.name} ({format_size(total)})", total) as advance:
                for file in files:
                    hub.hf_hub_download(
                        self.name, file, revision=self.revision, tqdm_class=_reporting(advance)
                    )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
            raise ColiError(self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        cause = error.__cause__ or error
        status = getattr(getattr(error, "response", getattr(cause, "response", None)), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on its hub page, then run `hf auth login`."
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return (
                f"{self.name} is not a folder here, and the hub has no such model for you. "
                "Check the spelling; for a private model, run `hf auth login`."
            )
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return f"Can't store {self.name} in the hub cache ({error}). Free some space, or set HF_HOME."
        reason = (str(cause).splitlines() or [type(cause).__name__])[0]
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
