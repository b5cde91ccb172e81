"""Routing traces: JSON lines, a header and then the experts of each forward pass."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from coli.checkpoint.gguf.files import is_gguf
from coli.memory.learning.lines import numbered_lines
from coli.memory.learning.usage_file import with_mtp_head
from coli.utils.errors import ColiError
from coli.utils.progress import Progress

FORMAT_VERSION = 1
MAX_TRACE_BYTES = 200_000_000  # 60,000 tokens of GLM-5.2
MAX_EXPERTS, MAX_LAYERS, MAX_ROWS = 16_384, 1024, 2**31
_RECORD = "Record a trace with `coli run --trace FILE`."


class LayerRequest(NamedTuple):
    """What one forward pass asks of one layer."""

    experts: list[int]
    rows: list[int] | None = None  # how many rows chose each; None for a single token


class Trace(NamedTuple):
    experts: list[int]  # how many each layer has
    layers: list[list[LayerRequest]]
    drafts: bool = False  # whether the last layer is the MTP head

    @property
    def routed_layers(self) -> list[bool]:
        """Which of the model's layers have experts. The MTP head, which a run may lack, is left out."""
        return [bool(count) for count in (self.experts[:-1] if self.drafts else self.experts)]

    def usage(self) -> list[list[float]]:
        """How many rows chose each expert of each layer."""
        usage = [[0.0] * count for count in self.experts]
        for counts, requests in zip(usage, self.layers, strict=True):
            for experts, rows in requests:
                for expert, count in zip(experts, rows or [1] * len(experts), strict=True):
                    counts[expert] += count
        return usage


class TraceWriter:
    def __init__(
        self, path: Path, experts: Sequence[int], progress: Progress, draft_experts: int = 0
    ) -> None:
        self._path, self._progress = path, progress
        self._last_layer = max((layer for layer, count in enumerate(experts) if count), default=0)
        self._pass: list[LayerRequest] = []
        if is_gguf(path):
            raise ColiError(f"--trace would overwrite the model {path}. Give it the name of a new file.")
        try:
            # Private, since routing says something about the text.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError as error:
            raise ColiError(
                f"Can't create {path}: {error.strerror}. Give --trace a file that you can write to."
            ) from error
        self._file = os.fdopen(descriptor, "w", buffering=1, encoding="utf-8")
        draft = {"draft": draft_experts} if draft_experts else {}
        self._write({"coli_trace": FORMAT_VERSION, "experts": list(experts), **draft})

    def add(self, layer: int, experts: list[int], rows: list[int] | None) -> None:
        if layer < len(self._pass):  # the pass before was abandoned or paused
            self._end_pass()
        self._pass += [LayerRequest([])] * (layer - len(self._pass))
        self._pass.append(LayerRequest(list(experts), rows and list(rows)))
        if layer >= self._last_layer:  # each step of a draft is a pass of its own
            self._end_pass()

    def close(self) -> None:
        if self._pass:
            self._end_pass()
        with suppress(OSError):  # every line was flushed, or its failure reported
            self._file.close()

    def _end_pass(self) -> None:
        requests, self._pass = self._pass, []
        line: dict[str, Any] = {"layers": [request.experts for request in requests]}
        if any(request.rows for request in requests):
            line["rows"] = [request.rows for request in requests]
        self._write(line)

    def _write(self, line: dict[str, Any]) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(json.dumps(line, separators=(",", ":")) + "\n")
        except OSError as error:
            self._progress.notice(f"Can't write to {self._path}: {error.strerror}. The trace ends here.")
            self.close()


def read_trace(path: Path, progress: Progress) -> Trace:
    """Without a header, every layer is taken to have as many experts as the highest id implies."""
    experts: list[int] | None = None
    layers: list[list[LayerRequest]] = []
    broken = draft = 0
    for number, line in numbered_lines(path, MAX_TRACE_BYTES, _RECORD):
        if broken:
            raise ColiError(f"Line {broken} of {path} is not valid JSON. {_RECORD}")
        try:
            content = json.loads(line)
        except (ValueError, RecursionError):
            broken = number
            continue
        try:
            if isinstance(content, dict) and "coli_trace" in content:
                experts = _header(content, experts, first=not layers)
                draft = max(draft, content.get("draft", 0))
                continue
            requests = _requests(content, experts and with_mtp_head(experts, draft))
        except ValueError as error:
            raise ColiError(f"Line {number} of {path} {error}") from None
        layers += [[] for _ in range(len(requests) - len(layers))]
        for layer, request in zip(layers, requests, strict=False):
            if request.experts:
                layer.append(request)
    if not any(layers):
        raise ColiError(f"{path} holds no routing. {_RECORD}")
    if broken:
        progress.notice(f"The last line of {path} is cut off, so it is left out.")
    if experts is None:
        count = 1 + max(max(request.experts) for layer in layers for request in layer)
        experts = [count if layer else 0 for layer in layers]
    experts = with_mtp_head(experts, draft)
    return Trace(experts, layers + [[] for _ in experts[len(layers) :]], bool(draft))


def _header(content: dict[str, Any], earlier: list[int] | None, first: bool) -> list[int]:
    version, experts = content["coli_trace"], content.get("experts")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(f"has format {version}, from a newer coli. Upgrade coli.")
    if (
        version != FORMAT_VERSION
        or not _whole_numbers(experts, 0, MAX_EXPERTS)
        or len(content["experts"]) > MAX_LAYERS
        or not _whole_numbers([content.get("draft", 0)], 0, MAX_EXPERTS)
    ):
        raise ValueError(f"is a damaged header. {_RECORD}")
    if not first and experts != earlier:
        raise ValueError("begins the trace of another model. Replay each from a file of its own.")
    return list(content["experts"])


def _requests(content: Any, counts: list[int] | None) -> list[LayerRequest]:
    layers = content.get("layers") if isinstance(content, dict) else None
    if not isinstance(layers, list):
        raise ValueError(f'has no list of "layers". {_RECORD}')
    counts = [MAX_EXPERTS] * MAX_LAYERS if counts is None else counts
    if len(layers) > len(counts):
        raise ValueError(f"has more than {len(counts):,} layers. {_RECORD}")
    all_rows = content.get("rows", [None] * len(layers))
    if not isinstance(all_rows, list) or len(all_rows) != len(layers):
        raise ValueError(f'needs an entry in "rows" for each layer. {_RECORD}')
    for layer, (experts, rows, count) in enumerate(zip(layers, all_rows, counts, strict=False)):
        if not _whole_numbers(experts, 0, count - 1) or len(set(experts)) < len(experts):
            raise ValueError(f"needs distinct experts below {count:,} for layer {layer}. {_RECORD}")
        if rows is not None and not (_whole_numbers(rows, 1, MAX_ROWS) and len(rows) == len(experts)):
            raise ValueError(f"needs a count of rows for each expert of layer {layer}. {_RECORD}")
    return list(map(LayerRequest, layers, all_rows))


def _whole_numbers(values: Any, least: int, most: int) -> bool:
    return isinstance(values, list) and all(type(value) is int and least <= value <= most for value in values)
