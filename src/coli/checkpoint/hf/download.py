"""Parts of a hub model's files by range requests, which go on from wherever one broke off."""

import mmap
import shlex
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import huggingface_hub as hub
import xxhash
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils._runtime import is_xet_available

from coli.checkpoint.hf.retries import FAILURES, TRANSIENT, Retries, is_refusal, reason_of
from coli.checkpoint.hf.shards import RemoteFile, Span
from coli.utils.errors import ColiError
from coli.utils.progress import Advance, Progress

CONNECTIONS = 6
SPANS_AHEAD = 8  # which bounds the memory
_RENEWALS = 3  # of a link that is refused, since its signature may have expired
_VERSIONS = 10  # of a span, of which two must agree
_SECONDS_BETWEEN_REPORTS = 0.25

_Result = TypeVar("_Result")


class NoRanges(ColiError):
    """The server sends only whole files."""


def gated(model: str) -> ColiError:
    return ColiError(f"{model} is gated. Accept its terms on its hub page, then run `hf auth login`.")


class Links:
    """Where the files of one revision are served. The hub limits `/resolve/`, and not the links it gives."""

    def __init__(self, model: str, revision: str, files: Mapping[str, RemoteFile]) -> None:
        self.model, self._revision, self._files = model, revision, files
        self._urls, self._locks = dict[str, str](), {file: threading.Lock() for file in files}

    def chunks(self, span: Span) -> Generator[bytes, None, None]:
        """One try."""
        file = self._files[span.file]
        if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE and file.xet_hash and is_xet_available():
            return self._by_xet(file, span)  # the CDN may refuse so large a file
        return self._by_http(file, span)

    def _url(self, file: str) -> str:
        with self._locks[file]:
            if file not in self._urls:
                url = hub.hf_hub_url(self.model, file, revision=self._revision)
                headers = {"Accept": "*/*"}  # the client's default gets Xet's metadata in place of a link
                timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
                self._urls[file] = hub.get_hf_file_metadata(url, timeout=timeout, headers=headers).location
            return self._urls[file]

    def _by_http(self, file: RemoteFile, span: Span) -> Generator[bytes, None, None]:
        url, is_part = self._url(file.name), span.size < file.size
        on_hub = urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]  # no other host may see the token
        headers = build_hf_headers(token=None if on_hub else False) | {"Accept-Encoding": "identity"}
        if is_part:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            if response.is_client_error and response.status_code not in TRANSIENT:
                with self._locks[file.name]:
                    if self._urls.get(file.name) == url:  # or another thread has renewed it
                        del self._urls[file.name]
            response.raise_for_status()
            if is_part and not response.headers.get("Content-Range", "").startswith(f"bytes {span.start}-"):
                one = f" {shlex.quote(file.name)}" * file.name.endswith(".gguf")  # and not every quantisation
                raise NoRanges(
                    f"The server of {self.model}, or a proxy on the way, doesn't send parts of files. Run "
                    f"`hf download {self.model}{one} --revision {self._revision}`, "
                    "then the same command again."
                )
            yield from response.iter_bytes()

    @cached_property
    def _xet(self) -> Any:
        import hf_xet  # type: ignore[import-untyped]

        return hf_xet.XetSession().new_download_stream_group(
            token_refresh_url=f"{constants.ENDPOINT}/api/models/{self.model}/xet-read-token/{self._revision}",
            token_refresh_headers=build_hf_headers(),
        )

    def _by_xet(self, file: RemoteFile, span: Span) -> Generator[bytes, None, None]:
        import hf_xet

        try:
            whole = hf_xet.XetFileInfo(file.xet_hash, file.size)
            lacking = span.size
            for chunk in self._xet.download_stream(whole, start=span.start, end=span.stop):
                lacking -= len(chunk)
                yield chunk
            if lacking > 0:  # now and then a stream ends before its error has come
                raise ConnectionError
        except (RuntimeError, ValueError, OSError) as error:
            raise ConnectionError("an error in the Xet transfer") from error  # its own text has signed URLs


class Connections:
    """Threads that download. Closing ends their work, so that neither an error nor Ctrl-C waits for it."""

    def __init__(self, links: Links, retries: Retries, progress: Progress) -> None:
        self.notice = progress.notice
        self.model, self._links, self._retries = links.model, links, retries
        self._pool = ThreadPoolExecutor(CONNECTIONS, "coli-download")
        self._jobs = ThreadPoolExecutor(1, "coli-fetch")
        self._closed, self._unreported = threading.Event(), deque[float]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for executor in (self._jobs, self._pool):
            executor.shutdown(wait=False, cancel_futures=True)

    def start(self, job: Callable[[], _Result]) -> Future[_Result]:
        """In the background, after the jobs before it."""
        return self._jobs.submit(job)

    def map(self, read: Callable[[str], _Result], files: Iterable[str]) -> Iterator[_Result]:
        return self._pool.map(read, files)

    def count(self, amount: float) -> None:
        """Progress of any thread, which `report` hands to the one that shows it."""
        self.require_open()
        self._unreported.append(amount)

    def report(self, advance: Advance) -> None:
        advance(sum(self._unreported.popleft() for _ in range(len(self._unreported))))

    def result(self, job: Future[_Result], advance: Advance) -> _Result:
        while not wait([job], _SECONDS_BETWEEN_REPORTS).done:
            self.report(advance)
        self.report(advance)
        return job.result()

    def require_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError

    def read(self, span: Span, received: Advance | None = None) -> memoryview:
        content = mmap.mmap(-1, span.size or 1, access=mmap.ACCESS_COPY)  # a thread's heap would never shrink
        failures = refusals = 0
        while lacking := span.size - content.tell():
            try:
                with closing(self._links.chunks(span._replace(start=span.stop - lacking))) as chunks:
                    for chunk in filter(None, chunks):
                        self.require_open()
                        size, failures, refusals = content.write(chunk[: span.size - content.tell()]), 0, 0
                        if received:
                            received(size)
                if content.tell() < span.size:
                    raise ConnectionError("the answer ended early")
            except FAILURES as error:
                if not is_refusal(error) or (refusals := refusals + 1) > _RENEWALS:
                    failures = self._pause(span.file, error, failures)
        return memoryview(content)[: span.size]

    def read_ahead(
        self, spans: Iterable[Span], received: Advance | None = None
    ) -> Generator[memoryview, None, None]:
        """Each span's bytes in turn, while later ones are on their way."""
        requests = (self._pool.submit(self.read, span, received) for span in spans)
        ahead = deque(islice(requests, SPANS_AHEAD))
        try:
            while ahead:
                yield ahead.popleft().result()
                ahead.extend(islice(requests, 1))
        finally:
            for request in ahead:
                request.cancel()

    def read_twice(self, span: Span, *versions: memoryview) -> memoryview:
        """The first bytes to come a second time, for lack of a checksum. `versions` have come once."""
        seen = set(map(xxhash.xxh3_128_digest, versions))
        while len(seen) < _VERSIONS:
            if (digest := xxhash.xxh3_128_digest(content := self.read(span))) in seen:
                return content
            seen.add(digest)
        raise ColiError(
            f"{span.file} of {self.model} has other bytes each time that it is downloaded. "
            "Check the connection and any proxy, and run the same command: it resumes."
        )

    def _pause(self, file: str, error: Exception, failures: int) -> int:
        try:
            return self._retries.pause(error, failures, self._closed)
        except errors.GatedRepoError:
            raise gated(self.model) from error
        except FAILURES:
            check = "your access to the model (`hf auth login`)" if is_refusal(error) else "the connection"
            raise ColiError(
                f"Downloading {file} of {self.model} failed ({reason_of(error)}). "
                f"Check {check}, and run the same command: it resumes."
            ) from error
