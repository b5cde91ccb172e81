"""Where each tensor lies in a container. It follows from the tensor table and the precision alone.

This is the stored format: changing a name, an order or a padding here needs a new format version.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from coli.checkpoint.safetensors import Entry
from coli.checkpoint.table import Role, Table, Tensor
from coli.errors import ColiError
from coli.kernels.encodings import ENCODINGS, F32, Q4, Q8, Encoding

ALIGNMENT = 4096  # what direct reads need on any drive
LARGEST_Q8_DENSE_BYTES = 8e9


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


@dataclass(frozen=True)
class Precision:
    experts: Encoding
    dense: Encoding
    vocabulary: Encoding

    @classmethod
    def choose(cls, table: Table, experts: str | None = None, dense: str | None = None) -> "Precision":
        """The encodings of those names. The defaults depend on the model, never on the machine."""
        small = sum(Q8.size(*t.matrix_shape) for t in table.dense_tensors() if t.role is not Role.VECTOR)
        for_dense = encoding_named(dense) or (Q8 if small < LARGEST_Q8_DENSE_BYTES else Q4)
        return cls(encoding_named(experts) or Q4, for_dense, Q8 if for_dense.quantized else F32)

    def of(self, role: Role) -> Encoding:
        by_role = {Role.EXPERT: self.experts, Role.DENSE: self.dense, Role.VOCABULARY: self.vocabulary}
        return by_role.get(role, F32)

    @property
    def encodings(self) -> set[Encoding]:
        return {self.of(role) for role in Role}

    @property
    def state_bytes(self) -> int:
        """The size of one value of attention state."""
        return 2 if self.dense.quantized else 4

    def __str__(self) -> str:
        return f"experts {self.experts.name}, dense {self.dense.name}"


def encoding_named(name: str | None) -> Encoding | None:
    if name is not None and name not in ENCODINGS:
        raise ColiError(f"There is no encoding {name!r}. Choose one of {', '.join(ENCODINGS)}.")
    return ENCODINGS[name] if name else None


@dataclass(frozen=True, slots=True)
class Part:
    """One tensor of a record."""

    key: str
    tensor: Tensor
    encoding: Encoding
    start: int  # within the record

    @property
    def tiled(self) -> bool:
        return self.tensor.role is not Role.VECTOR

    @property
    def shape(self) -> tuple[int, ...]:
        return self.encoding.tiled_shape(*self.tensor.matrix_shape) if self.tiled else self.tensor.shape

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * (1 if self.tiled else 4)


@dataclass(frozen=True, slots=True)
class Record:
    """What is placed as a whole: one expert, or one layer's dense weights."""

    name: str
    file: str
    start: int  # from the end of the file's header
    size: int
    parts: tuple[Part, ...]

    def entries(self) -> Iterator[tuple[str, Entry]]:
        for part in self.parts:
            dtype = "U8" if part.tiled else "F32"
            yield (
                f"{self.name}.{part.key}",
                Entry(dtype, part.shape, self.start + part.start, self.start + part.stop),
            )
        if padding := self.size - self.parts[-1].stop:  # safetensors allows no holes
            stop = self.start + self.size
            yield f"{self.name}.padding", Entry("U8", (padding,), stop - padding, stop)


class Layout:
    def __init__(self, table: Table, precision: Precision) -> None:
        self.precision = precision
        self.files: dict[str, list[Record]] = {}
        self.outer = self._add("outer", "outer", table.outer)
        self.embedding = (
            None if table.tied else self._add("embedding", "embedding", {"rows": table.embedding})
        )
        self.dense: list[Record] = []
        self.experts: list[list[Record]] = []
        for index, layer in enumerate(table.layers):
            self.dense.append(self._add(f"dense-{index:03}", f"layers.{index}", layer.dense))
            self.experts.append(
                [
                    self._add(f"experts-{index:03}", f"layers.{index}.experts.{number}", expert._asdict())
                    for number, expert in enumerate(layer.experts)
                ]
            )

    def _add(self, stem: str, name: str, tensors: Mapping[str, Tensor]) -> Record:
        parts: list[Part] = []
        # Vectors go last, where their odd lengths can't misalign a matrix.
        for key, tensor in sorted(tensors.items(), key=lambda item: (item[1].role is Role.VECTOR, item[0])):
            parts.append(Part(key, tensor, self.precision.of(tensor.role), parts[-1].stop if parts else 0))
        file = f"{stem}.safetensors"
        records = self.files.setdefault(file, [])
        start = records[-1].start + records[-1].size if records else 0
        records.append(Record(name, file, start, aligned(parts[-1].stop), tuple(parts)))
        return records[-1]

    def entries(self, file: str) -> dict[str, Entry]:
        return {name: entry for record in self.files[file] for name, entry in record.entries()}
