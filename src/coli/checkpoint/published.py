"""A checkpoint as its makers publish it: config.json and safetensors, in one file or in shards."""

import json
import math
import timeit
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from coli.checkpoint.companions import COMPANIONS as COMPANIONS
from coli.checkpoint.companions import CONFIG as CONFIG
from coli.checkpoint.companions import found_in
from coli.checkpoint.files import FETCH_AGAIN, USE_SAFETENSORS, read_json, refuse_foreign
from coli.checkpoint.held import SAME_MODEL, Held, Place, identify
from coli.checkpoint.layout import Layout, Part
from coli.checkpoint.precision import KEPT, Precision
from coli.checkpoint.safetensors import Header
from coli.checkpoint.shards import LocalShard, Remote, Span, shard_names
from coli.checkpoint.source import Cost, Source
from coli.checkpoint.spellings import quantization_of
from coli.checkpoint.table import Maker, Role, Table, Tensor
from coli.errors import ColiError
from coli.kernels.encodings import TILE, byte_values
from coli.kernels.jit import Bytes, Rows
from coli.kernels.quantize import LARGEST_WEIGHT, quantize
from coli.kernels.retile import retile

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
PIECE_WEIGHTS = 1 << 20  # converted at once, which bounds the memory
# Some tools save a tied head a second time, rope's constants, or scales for attention state in FP8.
_HARMLESS = ("lm_head.weight", ".inv_freq", ".k_scale", ".v_scale")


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


def weight_files(folder: Path, names: list[str], unused: tuple[str, ...] = ()) -> list[str]:
    """Which of a model's files hold weights that aren't `unused`. Only the index need be in `folder` yet."""
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    listed = {file for tensor, file in _weight_map(folder, names).items() if not tensor.startswith(unused)}
    return sorted(listed or (n for n in names if n.endswith(".safetensors") and not n.startswith(".")))


def _block_size(config: dict[str, Any], name: str) -> tuple[int, int]:
    match quantization_of(config).get("weight_block_size"):
        case None:
            return 128, 128
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise ColiError(f"In the {CONFIG} of {name}, weight_block_size is not two sizes. {FETCH_AGAIN}")


def _pieces(tensor: Tensor) -> Iterator[range]:
    rows = tensor.rows
    step = len(rows) if tensor.heads else max(1, PIECE_WEIGHTS // (tensor.shape[-1] * TILE)) * TILE
    return (rows[first : first + step] for first in range(0, len(rows), step))


def _takes_turns(tensor: Tensor) -> bool:
    """Whether its bytes hold the next part's too. Only an expert's are few enough to be kept for that."""
    return tensor.role is Role.EXPERT and tensor.rows.step > 1


class Checkpoint(Source):
    """A shard is opened when it is first needed."""

    def __init__(
        self,
        folder: Path,
        name: str,
        revision: str | None = None,
        remote: Remote | None = None,
        unused: tuple[str, ...] = (),
    ) -> None:
        """`name` is the hub id or path to show. Without a `revision`, a fingerprint stands in.

        Shards that hold only the table's `unused` tensors need not be there.
        """
        self.folder, self.name, self._remote = folder, name, remote
        names = remote.files if remote else shard_names(folder)
        require_safetensors(name, names)
        self.companions = found_in(folder)
        self._config, self._names = read_config(folder), names
        self.local_shards: dict[str, LocalShard] = {}
        self._unopened = weight_files(folder, names, unused)
        self._headers: dict[str, Header] = {}
        self._file_of: dict[str, str] = {}  # by tensor
        self._shared: dict[Span, Bytes] = {}  # what the last part leaves for the next
        self._maker = Maker.USUAL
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
            header = self._headers[file] = headers.get(file) or self.local_shards[file].header
            if twice := next((tensor for tensor in header.entries if tensor in self._file_of), None):
                raise ColiError(
                    f"{twice} is in both {self.name}/{self._file_of[twice]} and {file}. "
                    "Keep one model's files in a folder."
                )
            self._file_of |= dict.fromkeys(header.entries, file)
        self._unopened = [file for file in self._unopened if file not in files]

    def _find(self, name: str) -> Place | None:
        if name not in self._file_of and self._unopened and self._index.get(name) in self._unopened:
            self._open([self._index[name]])
        if name not in self._file_of and self._unopened:
            self._open(self._unopened)
        if not (file := self._file_of.get(name)):
            return None
        size, entries = self._headers[file]
        dtype, shape, start, _ = entries[name]
        return Place(name, file, size + start, dtype, shape)

    def _held(self, tensor: Tensor) -> Held:
        return identify(tensor, self._find, self.name, self._block, self._maker)

    def published(self, tensor: Tensor) -> str:
        """Its stored type, or MXFP4 or NVFP4."""
        return self._held(tensor).kind

    def check(self, table: Table) -> Table:
        """Refuse weights that aren't the config's. Returns the table of those that are here."""
        self._open(self._unopened)
        self._maker = table.maker
        table, unknown = table.held_in(self._file_of), set(self._file_of)

        def account_for(tensor: Tensor) -> str | None:
            unknown.difference_update((held := self._held(tensor)).names)
            return held.kind if held.kind in KEPT else None

        for tensor in table.dense_tensors():
            account_for(tensor)
        for tensor in (table.draft.dense | table.draft.indexer).values() if table.draft else ():
            account_for(tensor)
        for layer in table.all_layers:
            kinds = {account_for(tensor): tensor.name for expert in layer.experts for tensor in expert}
            if len(kinds) > 1:  # they would need different inputs
                raise ColiError(
                    f"In {self.name}, {' and '.join(kinds.values())} are experts of one layer, but their "
                    "types differ. Use the model's original release."
                )
        if extra := [
            name for name in unknown if not name.endswith(_HARMLESS) and not name.startswith(table.unused)
        ]:
            raise ColiError(
                f"{self.name} has a tensor that its config doesn't account for: {min(extra)}. {SAME_MODEL}"
            )
        return table

    def layout(self, table: Table, experts: str | None, dense: str | None, in_place: bool) -> Layout:
        """Of its container, once it has been checked against the config's table."""
        table = self.check(table)
        precision = Precision.choose(table, experts, dense, self.published)
        if (
            precision.experts.only_published
            and precision.experts != Precision.choose(table, published=self.published).experts
        ):
            raise ColiError(
                f"The experts of {self.name} are not in {experts}, and coli doesn't quantise to that. "
                "Leave out --experts, or choose q4."
            )
        return Layout(table, precision, in_place=in_place)

    def _spans(self, tensor: Tensor, rows: range) -> list[Span]:
        return self._held(tensor).spans(rows)

    def spans(self, parts: Iterable[Part]) -> list[Span]:
        """The bytes that the parts are made from."""
        return list(dict.fromkeys(s for part in parts for s in self._spans(part.tensor, part.tensor.rows)))

    def locate(self, tensor: Tensor) -> tuple[Span, Span, float]:
        """The codes and scales of a matrix in FP4, and its factor."""
        codes, scales, *rest = self._spans(tensor, tensor.rows)
        factor = float(self._fetch(rest[0]).view(np.float32)[0]) if rest else 1.0
        self._require_sound(tensor, factor, factor)
        return codes, scales, factor

    def _fetch(self, span: Span) -> Bytes:
        if span.file in self.local_shards or not self._remote:
            return self.local_shards[span.file].read(span.start, span.stop)
        return next(self._ahead) if self._ahead else self._remote.read(span)

    def read(self, tensor: Tensor, rows: range) -> Rows:
        """Some of a tensor's rows as float32 [rows, columns]."""
        held = self._held(tensor)
        return held.values(rows, list(map(self._fetch, held.spans(rows))))

    def _require_sound(self, tensor: Tensor, least: float, most: float) -> None:
        if not (least >= -LARGEST_WEIGHT and most <= LARGEST_WEIGHT):
            raise ColiError(
                f"{tensor.name} in {self.name} holds a NaN, an infinity or a value over "
                f"{LARGEST_WEIGHT:,.0f}, so the checkpoint is damaged. {FETCH_AGAIN}"
            )

    def _encode(self, part: Part, rows: range, contents: list[Bytes]) -> Bytes:
        tensor, held = part.tensor, self._held(part.tensor)
        if scale_type := part.encoding.byte_scales:
            codes, scales, factor = held.packed(rows, contents)
            sizes = byte_values(scale_type).take(scales, mode="wrap")
            self._require_sound(tensor, float(sizes.min()) * factor, float(sizes.max()) * factor)
            ends = rows[-1] == tensor.rows[-1]
            return retile(codes, scales, tensor.shape[-1], part.encoding, factor=factor if ends else None)
        values = tensor.arrange(held.values(rows, contents))
        self._require_sound(tensor, values.min(), values.max())
        return quantize(values, part.encoding) if part.tiled else values.view(np.uint8).ravel()

    def encode(self, part: Part) -> Iterator[Bytes]:
        earlier, self._shared = self._shared, {}
        for rows in _pieces(part.tensor):
            spans = self._spans(part.tensor, rows)
            contents = [earlier[span] if span in earlier else self._fetch(span) for span in spans]
            if _takes_turns(part.tensor):
                self._shared |= zip(spans, contents, strict=True)
            yield self._encode(part, rows, contents)

    def _requests(self, parts: list[Part]) -> Iterator[Span]:
        """What `encode` will fetch from afar, in its order."""
        shared = set[Span]()
        for part in parts:
            spans = [span for rows in _pieces(part.tensor) for span in self._spans(part.tensor, rows)]
            yield from (span for span in spans if span not in shared and span.file not in self.local_shards)
            shared = set(spans if _takes_turns(part.tensor) else ())

    @contextmanager
    def reading(self, parts: list[Part]) -> Iterator[None]:
        self._shared = {}
        if not self._remote:  # the system reads ahead in local files
            yield
            return
        with closing(self._remote.read_ahead(self._requests(parts))) as ahead:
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
