"""Where each tensor of a published checkpoint lies, and whether they are those of its weight spec."""

import json
import math
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from coli.checkpoint.hf.floats import FLOATS, INTEGERS
from coli.checkpoint.hf.folder import read_config, require_safetensors, weight_files, weight_map
from coli.checkpoint.hf.quant_schemes import QuantScheme, quantization_of, schemes_for, tensor_name
from coli.checkpoint.hf.shards import LocalShard, shard_names
from coli.checkpoint.hf.tensor import HfTensor, TensorLocation
from coli.checkpoint.layout import Layout
from coli.checkpoint.precision import KEPT, Precision
from coli.checkpoint.safetensors import Header
from coli.checkpoint.sidecars import CONFIG, found_in
from coli.checkpoint.weight_spec import FP8, Role, TensorSpec, Vendor, WeightSpec
from coli.utils.errors import ColiError
from coli.utils.files import FETCH_AGAIN

if TYPE_CHECKING:
    from coli.checkpoint.hf.hub import Repository  # slow to import, and seldom needed

_SAME_MODEL = f"Check that the weights and {CONFIG} are whole and come from the same model."
_OTHER_RELEASE = "Use the model's original release, in MXFP4, NVFP4, FP8 with block scales, BF16, F16 or F32."
# Some tools save a tied head a second time, rope's constants, or scales for a KV cache in FP8.
_HARMLESS = ("lm_head.weight", ".inv_freq", ".k_scale", ".v_scale")


def _block_size(config: dict[str, Any], name: str) -> tuple[int, int]:
    match quantization_of(config).get("weight_block_size"):
        case None:
            return 128, 128
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise ColiError(f"In the {CONFIG} of {name}, weight_block_size is not two sizes. {FETCH_AGAIN}")


class TensorIndex:
    """A shard is opened when it is first needed."""

    def __init__(
        self,
        folder: Path,
        name: str,
        revision: str | None = None,
        remote: "Repository | None" = None,
        unused: tuple[str, ...] = (),
    ) -> None:
        """`name` is the hub id or path to show. Without a `revision`, a fingerprint stands in.

        Shards that hold only the weight spec's `unused` tensors need not be there.
        """
        self.folder, self.name, self._remote = folder, name, remote
        names = remote.names if remote else shard_names(folder)
        require_safetensors(name, names)
        self._config, self._names, self.sidecars = read_config(folder), names, found_in(folder)
        self.local_shards: dict[str, LocalShard] = {}
        self._unopened = weight_files(folder, names, unused)
        self._headers: dict[str, Header] = {}
        self._file_of: dict[str, str] = {}  # by tensor
        self._vendor = Vendor.USUAL
        self.revision: str = revision or self._fingerprint()

    def _fingerprint(self) -> str:
        self._open(self._unopened)
        shards = sorted(shard.fingerprint for shard in self.local_shards.values())
        return xxhash.xxh3_128_hexdigest(json.dumps([self._config, shards], sort_keys=True).encode())

    @cached_property
    def _index(self) -> dict[str, str]:
        return weight_map(self.folder, self._names)

    @cached_property
    def _block(self) -> tuple[int, int]:
        return _block_size(self._config, self.name)

    def _open(self, files: list[str]) -> None:
        if lacking := [file for file in files if self._remote and file not in self._names]:
            raise ColiError(f"{self.name} lacks {lacking[0]}, which its index names. Tell its publisher.")
        far = [file for file in files if self._remote and not self._remote.is_here(file)]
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

    def _find(self, name: str) -> TensorLocation | None:
        if self._unopened and name not in self._file_of:
            self._open([self._index[name]] if self._index.get(name) in self._unopened else [])
            self._open([] if name in self._file_of else self._unopened)
        if not (file := self._file_of.get(name)):
            return None
        size, entries = self._headers[file]
        dtype, shape, start, _ = entries[name]
        return TensorLocation(name, file, size + start, dtype, shape)

    def _expect(
        self, place: TensorLocation, dtypes: Collection[str], *shapes: tuple[int, ...]
    ) -> TensorLocation:
        if place.dtype in dtypes and place.shape in shapes:
            return place
        where = f"{place.name} in {self.name}/{place.file}"
        if place.dtype in dtypes:
            raise ColiError(f"{where} has shape {list(place.shape)}, not {list(shapes[0])}. {_SAME_MODEL}")
        raise ColiError(
            f"{where} is stored as {place.dtype}, which coli doesn't decode for this tensor. {_OTHER_RELEASE}"
        )

    def _lacking(self, codes: TensorLocation, scales: str) -> ColiError:
        return ColiError(
            f"{codes.name} in {self.name}/{codes.file} is stored as {codes.dtype}, but its scales, "
            f"{scales}, are missing. {_OTHER_RELEASE}"
        )

    def _tensor(self, tensor: TensorSpec) -> HfTensor:
        """Its stored names and types tell what it is."""
        name, shape = tensor.name, tensor.shape
        if not (codes := self._find(name) or self._find(f"{name}_packed")):
            raise ColiError(f"{self.name} lacks the tensor {name}. {_SAME_MODEL}")
        possible = schemes_for(codes.dtype, codes.name == name, self._vendor)
        if not possible or tensor.role is Role.VECTOR:
            plain = INTEGERS | FLOATS if tensor.published in INTEGERS else FLOATS
            return HfTensor(tensor, self._expect(codes, plain if codes.name == name else (), shape))
        for scheme in possible:
            if scales := self._find(tensor_name(scheme.scales, name)):
                return self._scaled(tensor, scheme, codes, scales)
        raise self._lacking(codes, tensor_name(possible[0].scales, name))

    def _scaled(
        self, tensor: TensorSpec, scheme: QuantScheme, codes: TensorLocation, scales: TensorLocation
    ) -> HfTensor:
        stack, (rows, columns), factor = tensor.shape[:-2], tensor.shape[-2:], None
        is_fp8 = scheme.kind == FP8
        height, width = block = self._block if is_fp8 else (1, KEPT[scheme.kind].group)
        readable = not stack or (tensor.role is Role.EXPERT and not is_fp8)  # one matrix of a stack at a time
        readable &= is_fp8 or not tensor.transposed  # FP4's scales run along the rows
        self._expect(codes, [codes.dtype] * readable, (*stack, rows, columns if is_fp8 else -(-columns // 2)))
        self._expect(scales, scheme.scale_types, (*stack, -(-rows // height), -(-columns // width)))
        if scheme.factor:
            if not (factor := self._find(name := tensor_name(scheme.factor, tensor.name))):
                raise self._lacking(codes, name)
            self._expect(factor, ["F32"], stack, (math.prod(stack),))
        return HfTensor(tensor, codes, scheme, scales, factor, block)

    def published(self, tensor: TensorSpec) -> str:
        """Its stored type, or MXFP4 or NVFP4."""
        return self._tensor(tensor).kind

    def check(self, spec: WeightSpec) -> WeightSpec:
        """Refuse weights that aren't the config's. Returns the weight spec of those that are here."""
        self._open(self._unopened)
        self._vendor = spec.vendor
        spec, unknown = spec.held_in(self._file_of), set(self._file_of)

        def account_for(tensor: TensorSpec) -> str | None:
            unknown.difference_update((held := self._tensor(tensor)).names)
            return held.kind if held.kind in KEPT else None

        draft = (spec.draft.dense | spec.draft.indexer).values() if spec.draft else ()
        experts = (expert for layer in spec.all_layers for expert in layer.experts)
        biases = (matrix.bias for expert in experts for matrix in expert if matrix.bias)
        shards = (shard for table in spec.tables.values() for shard in table.shards)
        unknown.difference_update(*(table.constants for table in spec.tables.values()))
        for tensor in (*spec.dense_tensors(), *draft, *biases, *shards):
            account_for(tensor)
        for layer in spec.all_layers:
            kinds = {account_for(tensor): tensor.name for expert in layer.experts for tensor in expert}
            if len(kinds) > 1:  # they would need different inputs
                raise ColiError(
                    f"In {self.name}, {' and '.join(kinds.values())} are experts of one layer, but their "
                    "types differ. Use the model's original release."
                )
        if extra := [n for n in unknown if not (n.endswith(_HARMLESS) or n.startswith(spec.unused))]:
            raise ColiError(
                f"{self.name} has a tensor that its config doesn't account for: {min(extra)}. {_SAME_MODEL}"
            )
        return spec

    def layout(self, spec: WeightSpec, experts: str | None, dense: str | None, in_place: bool) -> Layout:
        """Of its container, once it has been checked against the config's weight spec."""
        spec = self.check(spec)
        precision = Precision.choose(spec, experts, dense, self.published)
        wanted = precision.bulk
        if wanted.only_published and wanted != Precision.choose(spec, published=self.published).experts:
            raise ColiError(
                f"The experts of {self.name} are not in {experts}, and coli doesn't quantise to that. "
                "Leave out --experts, or choose q4."
            )
        return Layout(spec, precision, in_place=in_place)
