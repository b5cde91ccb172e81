"""A checkpoint as its makers publish it: config.json and safetensors, in one file or in shards."""

import json
import math
import timeit
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from coli.checkpoint.companions import COMPANIONS as COMPANIONS
from coli.checkpoint.companions import CONFIG as CONFIG
from coli.checkpoint.companions import found_in
from coli.checkpoint.files import FETCH_AGAIN, USE_SAFETENSORS, read_json, refuse_foreign
from coli.checkpoint.floats import FLOATS, FP8, SCALE_SUFFIX, scale_blocks, widen
from coli.checkpoint.layout import Part
from coli.checkpoint.safetensors import ITEM_BYTES
from coli.checkpoint.shards import LocalShard, Remote, Span, shard_names
from coli.checkpoint.source import Cost, Source
from coli.checkpoint.table import Table, Tensor
from coli.errors import ColiError
from coli.kernels.encodings import TILE
from coli.kernels.jit import Bytes, Rows
from coli.kernels.quantize import LARGEST_WEIGHT, quantize

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
PIECE_WEIGHTS = 1 << 20  # converted at once, which bounds the memory
_SAME_MODEL = f"Check that the weights and {CONFIG} are whole and come from the same model."
_OTHER_RELEASE = "Use the model's original release, in FP8 with block scales, BF16, F16 or F32."


def read_config(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        with folder.open("rb") as file:
            refuse_foreign(folder, file.read(32))
        raise ColiError(f"{folder} is a file. Give the model's folder, which holds {CONFIG} and the weights.")
    if not (folder / CONFIG).exists():
        require_safetensors(str(folder), [path.name for path in folder.iterdir()])
    return read_json(folder / CONFIG, "Copy it from where the model came from.")


def is_synthetic(folder: Path) -> bool:
    return read_json(folder / CONFIG).get("coli_synthetic") is True


def require_safetensors(source: str, names: list[str]) -> None:
    if any(name.endswith(".safetensors") or name == INDEX for name in names):
        return
    for suffixes, kind in (((".gguf",), "GGUF"), ((".bin", ".pt", ".pth"), "pickled PyTorch")):
        if any(name.endswith(suffixes) for name in names):
            raise ColiError(f"{source} holds only {kind} weights. {USE_SAFETENSORS}")
    raise ColiError(f"{source} holds no .safetensors weights. Give the folder or hub id of a whole model.")


def _weight_map(folder: Path, names: list[str]) -> dict[str, str]:
    if SINGLE_FILE in names or INDEX not in names:
        return {}
    shards = read_json(folder / INDEX).get("weight_map")
    if not (
        isinstance(shards, dict) and all(isinstance(s, str) and Path(s).name == s for s in shards.values())
    ):
        raise ColiError(f"{folder / INDEX} should map each tensor to a file in its own folder. {FETCH_AGAIN}")
    return shards


def weight_files(folder: Path, names: list[str]) -> list[str]:
    """Which of a model's files hold its weights. Only the index need be in `folder` yet."""
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    listed = set(_weight_map(folder, names).values())
    return sorted(listed or (n for n in names if n.endswith(".safetensors") and not n.startswith(".")))


def _block_size(config: dict[str, Any], name: str) -> tuple[int, int]:
    quantization = config.get("quantization_config")
    match quantization.get("weight_block_size") if isinstance(quantization, dict) else None:
        case None:
            return 128, 128
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise ColiError(f"In the {CONFIG} of {name}, weight_block_size is not two sizes. {FETCH_AGAIN}")


class _Stored(NamedTuple):
    file: str
    start: int
    dtype: str
    shape: tuple[int, ...]

    def span(self, first: int, last: int) -> Span:
        row_bytes = self.shape[-1] * ITEM_BYTES[self.dtype]
        return Span(self.file, self.start + first * row_bytes, self.start + (last + 1) * row_bytes)


def _pieces(tensor: Tensor) -> Iterator[range]:
    rows = tensor.rows
    step = len(rows) if tensor.heads else max(1, PIECE_WEIGHTS // (tensor.shape[-1] * TILE)) * TILE
    return (rows[first : first + step] for first in range(0, len(rows), step))


class Checkpoint(Source):
    """A shard is opened when it is first needed."""

    def __init__(
        self, folder: Path, name: str, revision: str | None = None, remote: Remote | None = None
    ) -> None:
        """`name` is the hub id or path to show. Without a `revision`, a fingerprint stands in."""
        self.folder, self.name, self._remote = folder, name, remote
        names = remote.files if remote else shard_names(folder)
        require_safetensors(name, names)
        self.companions = found_in(folder)
        self._config, self._names = read_config(folder), names
        self.local_shards: dict[str, LocalShard] = {}
        self._unopened = weight_files(folder, names)
        self._places: dict[str, _Stored] = {}
        self._ahead: Iterator[Bytes] | None = None
        self.revision = revision or self._fingerprint()

    def _fingerprint(self) -> str:
        self._open(self._unopened)
        shards = sorted(shard.fingerprint for shard in self.local_shards.values())
        return xxhash.xxh3_128_hexdigest(json.dumps([self._config, shards], sort_keys=True).encode())

    @cached_property
    def _index(self) -> dict[str, str]:
        return _weight_map(self.folder, self._names)

    @cached_property
    def _block(self) -> tuple[int, int]:
        return _block_size(self._config, self.name)

    def _open(self, files: list[str]) -> None:
        far = [file for file in files if self._remote and not (self.folder / file).exists()]
        if lacking := [file for file in far if file not in self._names]:
            raise ColiError(f"{self.name} lacks {lacking[0]}, which its index names. Tell its publisher.")
        headers = dict(zip(far, self._remote.headers(far), strict=True)) if self._remote and far else {}
        for file in files:
            if file not in headers:
                self.local_shards[file] = LocalShard(self.folder / file)
            header = headers.get(file) or self.local_shards[file].header
            for tensor, entry in header.entries.items():
                if tensor in self._places:
                    raise ColiError(
                        f"{tensor} is in both {self._where(self._places[tensor])} and {file}. "
                        "Keep one model's files in a folder."
                    )
                self._places[tensor] = _Stored(file, header.size + entry.start, entry.dtype, entry.shape)
        self._unopened = [file for file in self._unopened if file not in files]

    def _where(self, stored: _Stored) -> str:
        return f"{self.name}/{stored.file}"

    def _find(self, name: str) -> _Stored | None:
        if name not in self._places and self._unopened and self._index.get(name) in self._unopened:
            self._open([self._index[name]])
        if name not in self._places and self._unopened:
            self._open(self._unopened)
        return self._places.get(name)

    def _stored(self, tensor: Tensor) -> list[_Stored]:
        """The weights, and their scales if they have any."""
        name, weights = tensor.name, self._find(tensor.name)
        if not weights:
            raise ColiError(f"{self.name} lacks the tensor {name}. {_SAME_MODEL}")
        self._expect(name, weights, tensor.shape, [*FLOATS, FP8] if len(tensor.shape) == 2 else [*FLOATS])
        if weights.dtype != FP8:
            return [weights]
        if not (scales := self._find(name + SCALE_SUFFIX)):
            raise ColiError(
                f"{name} in {self._where(weights)} is stored as {FP8}, but its scales, "
                f"{name + SCALE_SUFFIX}, are missing. {_OTHER_RELEASE}"
            )
        blocks = tuple(-(-size // block) for size, block in zip(tensor.shape, self._block, strict=True))
        self._expect(name + SCALE_SUFFIX, scales, blocks, [*FLOATS])
        return [weights, scales]

    def _expect(self, name: str, stored: _Stored, shape: tuple[int, ...], dtypes: list[str]) -> None:
        if stored.dtype not in dtypes:
            raise ColiError(
                f"{name} in {self._where(stored)} is stored as {stored.dtype}, which coli doesn't decode "
                f"for this tensor. {_OTHER_RELEASE}"
            )
        if stored.shape != shape:
            raise ColiError(
                f"{name} in {self._where(stored)} has shape {list(stored.shape)}, not {list(shape)}. "
                f"{_SAME_MODEL}"
            )

    def check(self, table: Table) -> Table:
        """Refuse weights that aren't the config's. Returns the table of those that are here."""
        self._open(self._unopened)
        table, wanted = table.held_in(self._places), set[str]()
        for tensor in table.tensors():
            scaled = len(self._stored(tensor)) > 1
            wanted.update([tensor.name, tensor.name + SCALE_SUFFIX] if scaled else [tensor.name])
        # Some tools save a tied head a second time, or rope's constants.
        harmless = ("lm_head.weight", ".inv_freq")
        if extra := [name for name in self._places if name not in wanted and not name.endswith(harmless)]:
            raise ColiError(
                f"{self.name} has a tensor that its config doesn't account for: {extra[0]}. {_SAME_MODEL}"
            )
        return table

    def _spans(self, tensor: Tensor, rows: range) -> list[Span]:
        weights, *scales = self._stored(tensor)
        first, last = rows.start, rows[-1]
        scaling = (stored.span(first // self._block[0], last // self._block[0]) for stored in scales)
        return [weights.span(first, last), *scaling]

    def spans(self, parts: Iterable[Part]) -> list[Span]:
        """The bytes that the parts are made from."""
        return [span for part in parts for span in self._spans(part.tensor, part.tensor.rows)]

    def _fetch(self, span: Span) -> Bytes:
        if span.file in self.local_shards or not self._remote:
            return self.local_shards[span.file].read(span.start, span.stop)
        return next(self._ahead) if self._ahead else self._remote.read(span)

    def _decode(self, tensor: Tensor, rows: range, contents: list[Bytes]) -> Rows:
        stored = zip(contents, self._stored(tensor), strict=True)
        values, *scales = (widen(content, place.dtype, place.shape[-1]) for content, place in stored)
        if scales:
            scale_blocks(values, rows.start, scales[0], self._block)
        return np.ascontiguousarray(values[:: rows.step])

    def read(self, tensor: Tensor, rows: range) -> Rows:
        """Some of a tensor's rows as float32 [rows, columns]."""
        return self._decode(tensor, rows, list(map(self._fetch, self._spans(tensor, rows))))

    def _encode(self, part: Part, rows: range, contents: list[Bytes]) -> Bytes:
        values = part.tensor.arrange(self._decode(part.tensor, rows, contents))
        if not (values.min() >= -LARGEST_WEIGHT and values.max() <= LARGEST_WEIGHT):
            raise ColiError(
                f"{part.tensor.name} in {self.name} holds a NaN, an infinity or a value over "
                f"{LARGEST_WEIGHT:,.0f}, so the checkpoint is damaged. {FETCH_AGAIN}"
            )
        return quantize(values, part.encoding) if part.tiled else values.view(np.uint8).ravel()

    def encode(self, part: Part) -> Iterator[Bytes]:
        for rows in _pieces(part.tensor):
            yield self._encode(part, rows, list(map(self._fetch, self._spans(part.tensor, rows))))

    @contextmanager
    def reading(self, parts: list[Part]) -> Iterator[None]:
        if not self._remote:  # the system reads ahead in local files
            yield
            return
        spans = (s for part in parts for rows in _pieces(part.tensor) for s in self._spans(part.tensor, rows))
        with closing(self._remote.read_ahead(s for s in spans if s.file not in self.local_shards)) as ahead:
            self._ahead = ahead
            try:
                yield
            finally:
                self._ahead = None

    def cost(self, parts: list[Part]) -> Cost:
        spans = self.spans(parts)
        for file in sorted({span.file for span in spans} & self.local_shards.keys()):
            self.local_shards[file].require()
        far = [span for span in spans if span.file not in self.local_shards]
        download = sum(span.size for span in far)
        waiting = download / self._remote.speed(far) if self._remote and far else 0
        return Cost(max(waiting, self._arithmetic_seconds(parts)), download)

    def _arithmetic_seconds(self, parts: list[Part]) -> float:
        """From the time that one piece takes, for each encoding."""
        weights, samples = Counter[str](), dict[str, Part]()
        for part in sorted(parts, key=lambda part: (not part.tensor.heads, part.stop - part.start)):
            weights[part.encoding.name] += math.prod(part.tensor.matrix_shape)
            samples[part.encoding.name] = part
        seconds = 0.0
        for encoding, part in samples.items():
            rows = next(_pieces(part.tensor))
            contents = list(map(self._fetch, self._spans(part.tensor, rows)))
            times = sorted(timeit.repeat(partial(self._encode, part, rows, contents), repeat=5, number=1))
            seconds += times[2] * weights[encoding] / (len(rows) * part.tensor.shape[-1])
        return seconds
