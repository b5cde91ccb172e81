"""How vendors name and type a quantised matrix's codes and scales, and what a config says of them."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from coli.checkpoint.hf.floats import FLOATS
from coli.checkpoint.sidecars import QUANTIZATION_CONFIG
from coli.checkpoint.weight_spec import FP8, MXFP4, NVFP4, Role, TensorSpec, Vendor
from coli.compute.encodings import E4M3, E8M0
from coli.utils.files import read_json


class QuantScheme(NamedTuple):
    """In the names, {0} is the weight spec's, and {1} is that without `.weight`."""

    kind: str
    vendor: Vendor
    codes: str
    code_type: str
    scales: str
    scale_types: tuple[str, ...]  # the vendor's own first
    factor: str | None = None  # a float32 for the matrix, or for each of a stack
    unneeded: tuple[tuple[str, str, tuple[int, ...]], ...] = ()  # each one's name, type and shape


SCHEMES = (
    QuantScheme(FP8, Vendor.USUAL, "{0}", FP8, "{0}_scale_inv", tuple(FLOATS)),
    QuantScheme(FP8, Vendor.DEEPSEEK, "{0}", FP8, "{1}.scale", (E8M0, *FLOATS)),
    QuantScheme(MXFP4, Vendor.DEEPSEEK, "{0}", "I8", "{1}.scale", (E8M0,)),
    QuantScheme(MXFP4, Vendor.MOONSHOT, "{0}_packed", "U8", "{0}_scale", ("U8", E8M0)),
    QuantScheme(
        NVFP4,
        Vendor.USUAL,
        "{0}",
        "U8",
        "{0}_scale",
        (E4M3,),
        "{0}_scale_2",
        (("{1}.input_scale", "F32", ()),),
    ),
    QuantScheme(
        NVFP4,
        Vendor.THINKING_MACHINES,
        "{0}",
        "U8",
        "{0}.scale",
        (E4M3,),
        "{0}.scale2",
        (("{0}.input_amax", "BF16", (1,)), ("{0}.original_shape", "I64", (3,))),
    ),
)


def tensor_name(pattern: str, name: str) -> str:
    return pattern.format(name, name.removesuffix(".weight"))


@cache
def schemes_for(code_type: str, under_own_name: bool, vendor: Vendor) -> list[QuantScheme]:
    """Those that such codes could be in, the vendor's first."""
    fitting = (s for s in SCHEMES if s.code_type == code_type and (s.codes == "{0}") == under_own_name)
    return sorted(fitting, key=lambda scheme: scheme.vendor is not vendor)


@cache
def scheme_of(kind: str, vendor: Vendor) -> QuantScheme:
    """The vendor's own, if it has one."""
    return min((s for s in SCHEMES if s.kind == kind), key=lambda s: s.vendor is not vendor)


def with_quantization(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """ModelOpt describes a release in a file of its own."""
    return read_json(folder / QUANTIZATION_CONFIG, optional=True) | config


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Empty for a release that isn't quantised."""
    text = config.get("text_config")
    places = config, text if isinstance(text, dict) else {}
    found = [config.get("quantization"), *(place.get("quantization_config") for place in places)]
    return {key: value for part in found if isinstance(part, dict) for key, value in part.items()}


def described(config: dict[str, Any]) -> Callable[[TensorSpec], str]:
    """Each tensor's type in the release that a config describes. With weights at hand, they decide."""
    quantization = quantization_of(config)
    algorithm = str(quantization.get("quant_algo", NVFP4 * (quantization.get("quant_method") == "modelopt")))
    is_nvfp4, has_fp8 = algorithm.upper() == NVFP4, bool(quantization)
    lists = (quantization.get(key) for key in ("exclude_modules", "ignore"))
    excluded = [str(module) for found in lists if isinstance(found, list) for module in found]

    @cache
    def is_excluded(experts: str) -> bool:
        return any(fnmatchcase(f"{experts}.", module.removesuffix(".") + ".*") for module in excluded)

    def published(tensor: TensorSpec) -> str:
        of_layer = "".join(tensor.name.rpartition(".experts")[:2]) if is_nvfp4 else ""
        if is_nvfp4 and tensor.role is Role.EXPERT and not is_excluded(of_layer):
            return NVFP4
        return "BF16" if tensor.published == FP8 and (is_nvfp4 or not has_fp8) else tensor.published

    return published
