"""How much each column of each matrix matters: the file that `coli calibrate` writes and a conversion reads.

It is a NumPy archive. `N.KEY` is for a dense matrix of layer N, `N.experts` for its experts' gate and up
matrices, and `N.intermediates` has a row for each expert's down matrix.
"""

import errno
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from coli.checkpoint.weight_spec import Role, TensorSpec, WeightSpec
from coli.compute.cpu.jit import Floats, Rows
from coli.utils.errors import ColiError
from coli.utils.files import scratch_name, unreadable, writing

FORMAT_VERSION = 1
EXPERTS, INTERMEDIATES = "experts", "middles"
_ESTIMATE_LIMIT = 64  # times the median
_REMEDY = "Make it with `coli calibrate`, on a container of the same model."


def write_importance(path: Path, arrays: Iterable[tuple[str, Rows]]) -> None:
    scratch = path.with_name(scratch_name(path.name))
    with writing(path.parent):
        with zipfile.ZipFile(scratch, "w") as archive:
            # The version comes last, so that it is missed if damage cuts the directory short.
            for name, values in chain(arrays, [("format_version", np.array(FORMAT_VERSION))]):
                with archive.open(f"{name}.npy", "w") as entry:  # one at a time, unlike np.savez
                    np.save(entry, values)
        scratch.replace(path)


def estimated_from(values: Iterable[Rows]) -> Floats:
    """From a value matrix's rows, with no text: training leaves its columns small where inputs are large."""
    squares = sum(np.square(rows, dtype=np.float64).sum(0) for rows in values) + np.float64(1e-30)
    return np.asarray((np.median(squares) / squares).clip(1 / _ESTIMATE_LIMIT, _ESTIMATE_LIMIT), np.float32)


class Importance:
    def __init__(self, path: Path, spec: WeightSpec) -> None:
        self._path, self._array = path, lru_cache(2)(self._read)
        self._places: dict[str, tuple[str, int]] = {}  # by a tensor's identity, an array and its row
        try:
            self.digest, names = self._check_whole()
        except ColiError:
            raise
        except Exception as error:  # zipfile and NumPy have many ways to say it
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EISDIR):
                raise unreadable(path, error, _REMEDY) from error
            raise ColiError(f"{path} is no importance file, or is damaged. {_REMEDY}") from error
        shapes = {}
        for n, layer in enumerate(spec.layers):
            for key, tensor in layer.dense.items():
                if tensor.role is Role.DENSE and f"{n}.{key}" in names:  # unless the text never reached it
                    self._places[tensor.identity], shapes[f"{n}.{key}"] = (f"{n}.{key}", 0), _shape(tensor)
            for row, (gate, up, down) in enumerate(layer.experts):
                self._places[gate.identity] = self._places[up.identity] = f"{n}.{EXPERTS}", 0
                self._places[down.identity] = f"{n}.{INTERMEDIATES}", row
                shapes[f"{n}.{EXPERTS}"], shapes[f"{n}.{INTERMEDIATES}"] = _shape(gate), _shape(down, row + 1)
        if shapes != names:
            raise ColiError(f"{path} was measured on another model. {_REMEDY}")

    def _check_whole(self) -> tuple[str, dict[str, tuple[int, ...]]]:
        digest, shapes = xxhash.xxh3_64(), {}
        with np.load(self._path) as archive:
            if (version := int(archive["format_version"])) > FORMAT_VERSION:
                raise ColiError(f"{self._path} has format version {version}, which is too new. Upgrade coli.")
            for name in sorted(set(archive) - {"format_version"}):
                values = archive[name].astype(np.float32)
                if not (np.isfinite(values) & (values > 0)).all():
                    raise ValueError(f"{name} isn't positive")
                digest.update(values.tobytes())
                shapes[name] = values.shape
        return digest.hexdigest(), shapes

    def _read(self, name: str) -> Rows:
        with np.load(self._path) as archive:
            values: Rows = archive[name].astype(np.float32)
        return values

    def of(self, tensor: TensorSpec) -> Floats | None:
        name, row = self._places.get(tensor.identity, (None, 0))
        return None if name is None else self._array(name)[row]


def _shape(tensor: TensorSpec, rows: int = 1) -> tuple[int, ...]:
    return rows, tensor.matrix_shape[1]
