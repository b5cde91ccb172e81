"""Which encoding each tensor has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from coli.checkpoint.table import Role, Table, Tensor
from coli.errors import ColiError
from coli.kernels.encodings import ENCODINGS, F32, Q4, Q8, Encoding

LARGEST_Q8_DENSE_BYTES = 8e9
_LEAST_DENSE_BITS = 4  # every token passes through the dense part, which is small beside the experts


@dataclass(frozen=True)
class Precision:
    experts: Encoding
    dense: Encoding
    vocabulary: Encoding  # also the indexer's and the draft layer's
    exceptions: Mapping[str, Encoding] = field(default_factory=dict, hash=False)  # by a tensor's identity

    @classmethod
    def choose(cls, table: Table, experts: str | None = None, dense: str | None = None) -> "Precision":
        """The encodings of those names. The defaults depend on the model, never on the machine."""
        for_experts, for_dense = encodings_named(experts, dense)
        small = sum(Q8.size(*t.matrix_shape) for t in table.dense_tensors() if t.role is not Role.VECTOR)
        for_dense = for_dense or (Q8 if small < LARGEST_Q8_DENSE_BYTES else Q4)
        return cls(for_experts or Q4, for_dense, Q8 if for_dense.quantized else F32)

    def of(self, tensor: Tensor) -> Encoding:
        if self.exceptions and tensor.identity in self.exceptions:
            return self.exceptions[tensor.identity]
        if tensor.role is Role.EXPERT:
            return self.experts
        return {Role.DENSE: self.dense, Role.FRAGILE: self.vocabulary}.get(tensor.role, F32)

    def map(self, change: Callable[[Encoding], Encoding]) -> "Precision":
        exceptions = {name: change(encoding) for name, encoding in self.exceptions.items()}
        return Precision(change(self.experts), change(self.dense), change(self.vocabulary), exceptions)

    @property
    def encodings(self) -> set[Encoding]:
        return {F32, self.experts, self.dense, self.vocabulary, *self.exceptions.values()}

    @property
    def state_bytes(self) -> int:
        """The size of one value of attention state."""
        return 2 if self.dense.quantized else 4

    def __str__(self) -> str:
        inputs = ", float inputs" * self.experts.float_inputs
        return f"experts {self.experts.name}, dense {self.dense.name}{inputs}"


def encodings_named(experts: str | None, dense: str | None) -> tuple[Encoding | None, Encoding | None]:
    for part, name, least in (("experts", experts, 0), ("the dense part", dense, _LEAST_DENSE_BITS)):
        known = [encoding.name for encoding in ENCODINGS.values() if encoding.bits >= least]
        if name is not None and name not in known:
            raise ColiError(f"There is no encoding {name!r} for {part}. Choose one of {', '.join(known)}.")
    return ENCODINGS[experts] if experts else None, ENCODINGS[dense] if dense else None
