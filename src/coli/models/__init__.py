"""Model families, one file each, over shared blocks."""

from typing import Any

from coli.errors import ColiError
from coli.models.base import Model
from coli.models.granite import Granite
from coli.models.olmoe import Olmoe

FAMILIES: dict[str, type[Model[Any]]] = {"granitemoe": Granite, "olmoe": Olmoe}


def family_of(config: dict[str, Any], source: str) -> type[Model[Any]]:
    kind = config.get("model_type")
    if isinstance(kind, str) and kind in FAMILIES:
        return FAMILIES[kind]
    known = f"coli runs the Mixture-of-Experts families {' and '.join(FAMILIES)}."
    if not isinstance(kind, str):
        raise ColiError(f"The config.json of {source} has no model_type. {known}")
    if "expert" in repr(config):
        raise ColiError(f"{source} is a {kind} model, which coli doesn't implement. {known}")
    raise ColiError(f"{source} is a dense model ({kind}), with no experts to stream. {known} Try llama.cpp.")
