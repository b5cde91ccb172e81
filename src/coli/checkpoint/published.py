"""A checkpoint as its makers publish it: config.json and safetensors, in one file or in shards."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from coli.checkpoint.files import FETCH_AGAIN, USE_SAFETENSORS, read_json, refuse_foreign, unreadable
from coli.checkpoint.layout import Part
from coli.checkpoint.safetensors import Entry, read_header
from coli.checkpoint.table import Table, Tensor
from coli.errors import ColiError
from coli.kernels.encodings import TILE
from coli.kernels.jit import Bytes
from coli.kernels.quantize import LARGEST_WEIGHT, quantize

CONFIG, INDEX, SINGLE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"
# What a container keeps of its source besides the weights. None of it is code.
COMPANIONS = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
PIECE_WEIGHTS = 1 << 20  # converted at once, which bounds the memory
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def _numpy_type(dtype: str) -> Any:
    if hasattr(np, name := _DTYPES[dtype]):
        return getattr(np, name)
    import ml_dtypes  # takes up to a second, which only a conversion should wait for

    return getattr(ml_dtypes, name)


def read_config(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        with folder.open("rb") as file:
            refuse_foreign(folder, file.read(32))
        raise ColiError(f"{folder} is a file. Give the model's folder, which holds {CONFIG} and the weights.")
    if not (folder / CONFIG).exists():
        require_safetensors(str(folder), [path.name for path in folder.iterdir()])
    return read_json(folder / CONFIG, "Copy it from where the model came from.")


def require_safetensors(source: str, names: list[str]) -> None:
    if any(name.endswith(".safetensors") or name == INDEX for name in names):
        return
    for suffixes, kind in (((".gguf",), "GGUF"), ((".bin", ".pt", ".pth"), "pickled PyTorch")):
        if any(name.endswith(suffixes) for name in names):
            raise ColiError(f"{source} holds only {kind} weights. {USE_SAFETENSORS}")
    raise ColiError(f"{source} holds no .safetensors weights. Give the folder or hub id of a whole model.")


def weight_files(folder: Path, names: list[str]) -> list[str]:
    """Which of a model's files hold its weights. Only the index need be in `folder` yet."""
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if INDEX not in names:
        return sorted(name for name in names if name.endswith(".safetensors") and not name.startswith("."))
    shards = read_json(folder / INDEX).get("weight_map")
    if not (
        isinstance(shards, dict) and all(isinstance(s, str) and Path(s).name == s for s in shards.values())
    ):
        raise ColiError(f"{folder / INDEX} should map each tensor to a file in its own folder. {FETCH_AGAIN}")
    return sorted(set(shards.values()))


class Checkpoint:
    def __init__(self, folder: Path, name: str, revision: str | None = None) -> None:
        """`name` is the hub id or path to show. Without a `revision`, the files' sizes and dates stand in."""
        self.folder, self.name = folder, name
        names = [path.name for path in folder.iterdir()]
        require_safetensors(name, names)
        self.companions = [folder / name for name in COMPANIONS if name in names]
        shards = [folder / name for name in weight_files(folder, names)]
        self._places: dict[str, tuple[Path, int, Entry]] = {}
        for path in shards:
            header = read_header(path, FETCH_AGAIN)
            for tensor, entry in header.entries.items():
                if tensor in self._places:
                    raise ColiError(
                        f"{tensor} is in both {self._places[tensor][0]} and {path.name}. "
                        "Keep one model's files in a folder."
                    )
                self._places[tensor] = path, header.size + entry.start, entry
        stamps = [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in self.companions + shards
        ]
        self.revision = revision or xxhash.xxh3_128_hexdigest(repr(stamps).encode())

    def check(self, table: Table) -> Table:
        """Refuse weights that aren't the config's. Returns the table of those that are here."""
        table = table.held_in(self._places)
        remedy = f"Check that the weights and {CONFIG} are whole and come from the same model."
        wanted = {tensor.name: tensor.shape for tensor in table.tensors()}
        for name, shape in wanted.items():
            if name not in self._places:
                raise ColiError(f"{self.name} lacks the tensor {name}. {remedy}")
            path, _, entry = self._places[name]
            if entry.dtype not in _DTYPES:
                raise ColiError(
                    f"{name} in {path} is stored as {entry.dtype}. Use the model's F32, F16 or BF16 release."
                )
            if entry.shape != shape:
                raise ColiError(
                    f"{name} in {path} has shape {list(entry.shape)}, not {list(shape)}. {remedy}"
                )
        # Some tools save a tied head a second time, or rope's constants.
        harmless = ("lm_head.weight", ".inv_freq")
        if extra := [name for name in self._places if name not in wanted and not name.endswith(harmless)]:
            raise ColiError(
                f"{self.name} has a tensor that its config doesn't account for: {extra[0]}. {remedy}"
            )
        return table

    def read(self, tensor: Tensor, rows: range) -> NDArray[np.float32]:
        """Some of a tensor's rows as float32 [rows, columns]."""
        path, start, entry = self._places[tensor.name]
        stored = np.empty((rows[-1] + 1 - rows.start, tensor.shape[-1]), _numpy_type(entry.dtype))
        try:
            with path.open("rb") as file:
                file.seek(start + rows.start * stored[0].nbytes)
                if file.readinto(stored.view(np.uint8).data) != stored.nbytes:
                    raise ColiError(f"{path} became shorter while it was being read. {FETCH_AGAIN}")
        except OSError as error:
            raise unreadable(path, error, FETCH_AGAIN) from error
        return np.ascontiguousarray(stored[:: rows.step], np.float32)

    def encode(self, part: Part) -> Iterator[Bytes]:
        tensor = part.tensor
        step = len(tensor.rows) if tensor.heads else max(1, PIECE_WEIGHTS // (tensor.shape[-1] * TILE)) * TILE
        for first in range(0, len(tensor.rows), step):
            values = tensor.arrange(self.read(tensor, tensor.rows[first : first + step]))
            if not (values.min() >= -LARGEST_WEIGHT and values.max() <= LARGEST_WEIGHT):
                raise ColiError(
                    f"{tensor.name} in {self.name} holds a NaN, an infinity or a value over "
                    f"{LARGEST_WEIGHT:,.0f}, so the checkpoint is damaged. {FETCH_AGAIN}"
                )
            yield quantize(values, part.encoding) if part.tiled else values.view(np.uint8).ravel()
