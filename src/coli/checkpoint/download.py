"""Parts of a hub model's files by HTTP range requests, which go on from wherever one broke off."""

import mmap
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from typing import NamedTuple
from urllib.parse import urlsplit

import huggingface_hub as hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from coli.checkpoint.safetensors import Header, parse_header
from coli.checkpoint.shards import Span
from coli.errors import ColiError
from coli.kernels.jit import Bytes
from coli.progress import Progress
from coli.units import format_duration

CONNECTIONS = 6
BATCH_BYTES, BATCHES_AHEAD = 16_000_000, 8  # together they bound the memory
TRIES = 12  # in a row without a byte; the waits between them add up to five minutes
FIRST_WAIT, LONGEST_WAIT, LONGEST_ASKED_WAIT, SILENT_WAIT = 0.5, 60.0, 3600.0, 5.0  # seconds
_IMPATIENT_WAIT = 1.0
_RENEWALS = 3  # of an address that is refused, since its signature may have expired
_GAP_BYTES = 16_384  # cheaper to fetch than to ask twice
_TRIAL_SECONDS, _TRIAL_SHARE = 3.0, 0.02


class _Address(NamedTuple):
    url: str  # often signed, and then good for a while only
    size: int


def response_of(error: BaseException) -> httpx.Response | None:
    response: httpx.Response | None = getattr(error, "response", getattr(error.__cause__, "response", None))
    return response


def is_busy(response: httpx.Response | None) -> bool:
    return response is not None and (response.status_code in (408, 429) or response.status_code >= 500)


def is_refusal(response: httpx.Response | None) -> bool:
    return response is not None and not is_busy(response)


def seconds_to_wait(failures: int, response: httpx.Response | None) -> float:
    wait = min(FIRST_WAIT * 2.0 ** (failures - 1), LONGEST_WAIT)
    if response is None:
        return wait
    limit, asked = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    if limit and not limit.remaining:
        asked = str(limit.reset_in_seconds)
    return max(wait, min(float(asked), LONGEST_ASKED_WAIT)) if asked.isdecimal() else wait


def reason_of(error: BaseException) -> str:
    if (response := response_of(error)) is not None:
        return f"HTTP {response.status_code} {response.reason_phrase}"  # its own text has the signed URL
    cause = error.__cause__ or error
    return (str(cause).splitlines() or [type(cause).__name__])[0]


class RangeReader:
    def __init__(
        self, name: str, revision: str, files: list[str], progress: Progress, patient: bool = True
    ) -> None:
        self._patient = patient
        self.files, self._name, self._revision, self._progress = files, name, revision, progress
        self._addresses: dict[str, _Address] = {}
        self._locks = {file: threading.Lock() for file in files}
        self._announced_until = 0.0

    def headers(self, files: list[str]) -> list[Header]:
        with _workers() as (pool, stop), self._progress.task("Reading headers", len(files)) as advance:
            headers = []
            for header in pool.map(lambda file: self._header(file, stop), files):
                headers.append(header)
                advance(1)
            return headers

    def _header(self, file: str, stop: threading.Event) -> Header:
        def read(start: int, size: int) -> bytes:
            return b"".join(self._stream(Span(file, start, start + size), stop))

        for failures in count(1):
            try:
                size = self._address(file).size
                break
            except (OSError, httpx.HTTPError) as error:
                self._pause(file, error, failures, stop)
        return parse_header(read, size, f"{self._name}/{file}", "Ask its publisher to upload it again.")

    def read(self, span: Span) -> Bytes:
        return self._read(span, threading.Event())

    def _read(self, span: Span, stop: threading.Event) -> Bytes:
        content = mmap.mmap(-1, span.size, access=mmap.ACCESS_COPY)  # a thread's heap would never shrink
        for chunk in self._stream(span, stop):
            content.write(chunk)
        return np.frombuffer(content, np.uint8)

    def read_ahead(self, spans: Iterable[Span]) -> Generator[Bytes, None, None]:
        ahead = deque[tuple[list[Span], dict[Span, Future[Bytes]]]]()

        def oldest() -> Iterator[Bytes]:
            batch, requests = ahead.popleft()
            for span in batch:
                run = next(r for r in requests if r.file == span.file and r.start <= span.start < r.stop)
                yield requests[run].result()[span.start - run.start : span.stop - run.start]

        with _workers() as (pool, stop):
            for batch in _batches(spans):
                ahead.append((batch, {run: pool.submit(self._read, run, stop) for run in _joined(batch)}))
                if len(ahead) > BATCHES_AHEAD:
                    yield from oldest()
            while ahead:
                yield from oldest()

    def speed(self, spans: list[Span]) -> float:
        share = max(1, int(sum(span.size for span in spans) * _TRIAL_SHARE / CONNECTIONS))
        largest = sorted(_joined(spans), key=lambda span: span.size)[-CONNECTIONS:]
        start = time.perf_counter()

        def trial(span: Span, stop: threading.Event) -> int:
            received, span = 0, span._replace(stop=min(span.stop, span.start + share))
            with closing(self._stream(span, stop)) as chunks:
                for chunk in chunks:
                    received += len(chunk)
                    if time.perf_counter() > start + _TRIAL_SECONDS:
                        break
            return received

        with _workers() as (pool, stop):
            return sum(pool.map(lambda span: trial(span, stop), largest)) / (time.perf_counter() - start)

    def _stream(self, span: Span, stop: threading.Event) -> Generator[bytes, None, None]:
        failures = refusals = 0
        while span.size:
            try:
                with self._request(span) as response:
                    for chunk in response.iter_raw():
                        if stop.is_set():
                            raise _Abandoned
                        chunk, failures, refusals = chunk[: span.size], 0, 0
                        span = span._replace(start=span.start + len(chunk))
                        yield chunk
                if span.size:
                    raise ConnectionError("the answer ended early")
            except (OSError, httpx.HTTPError) as error:
                if is_refusal(response_of(error)) and (refusals := refusals + 1) <= _RENEWALS:
                    with self._locks[span.file]:
                        self._addresses.pop(span.file, None)
                else:
                    self._pause(span.file, error, failures := failures + 1, stop)

    def _address(self, file: str) -> _Address:
        """Asked for once, since the hub limits these requests, and not those to the address."""
        with self._locks[file]:
            if file not in self._addresses:
                url = hub.hf_hub_url(self._name, file, revision=self._revision)
                found = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
                if found.size is None:
                    raise self._no_ranges()
                self._addresses[file] = _Address(found.location, found.size)
            return self._addresses[file]

    @contextmanager
    def _request(self, span: Span) -> Iterator[httpx.Response]:
        url, wanted = self._address(span.file).url, f"{span.start}-{span.stop - 1}"
        on_hub = urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]  # no other host may see the token
        headers = build_hf_headers(token=None if on_hub else False)
        headers |= {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            response.raise_for_status()
            if not response.headers.get("Content-Range", "").startswith(f"bytes {span.start}-"):
                raise self._no_ranges()
            yield response

    def _no_ranges(self) -> ColiError:
        return ColiError(
            f"The server of {self._name}, or a proxy on the way, doesn't send parts of files. Run "
            f"`hf download {self._name} --revision {self._revision}`, and then the same command again."
        )

    def _pause(self, file: str, error: Exception, failures: int, stop: threading.Event) -> None:
        """Wait before the next try, or give up."""
        response, reason = response_of(error), reason_of(error)
        refused, wait, now = is_refusal(response), seconds_to_wait(failures, response), time.monotonic()
        given_up = failures >= TRIES or (not self._patient and wait > _IMPATIENT_WAIT)
        if refused or given_up or isinstance(error, errors.OfflineModeIsEnabled):
            check = "your access to the model (`hf auth login`)" if refused else "the connection"
            raise ColiError(
                f"Downloading {file} of {self._name} failed ({reason}). "
                f"Check {check}, and run the same command: it resumes."
            ) from error
        if wait > SILENT_WAIT and now > self._announced_until:
            self._announced_until = now + wait
            self._progress.notice(f"Download paused ({reason}). Next try in {format_duration(wait)}.")
        if stop.wait(wait):
            raise _Abandoned


class _Abandoned(Exception):
    """Nobody waits for this request any more."""


@contextmanager
def _workers() -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """The event ends their work, so that neither an error nor Ctrl-C has to wait for it."""
    pool, stop = ThreadPoolExecutor(CONNECTIONS, "coli-download"), threading.Event()
    try:
        yield pool, stop
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    batch, size = list[Span](), 0
    for span in spans:
        batch.append(span)
        if (size := size + span.size) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _joined(spans: list[Span]) -> list[Span]:
    """The fewest requests that cover the spans."""
    runs: list[Span] = []
    for span in sorted(spans):
        if runs and runs[-1].file == span.file and span.start <= runs[-1].stop + _GAP_BYTES:
            runs[-1] = runs[-1]._replace(stop=max(runs[-1].stop, span.stop))
        else:
            runs.append(span)
    return runs
