"""Model families, one file each, over shared blocks."""

from dataclasses import dataclass
from typing import Any

from coli.checkpoint.table import Table
from coli.errors import ColiError
from coli.models.base import Model
from coli.models.glm import Glm
from coli.models.granite import Granite
from coli.models.olmoe import Olmoe

FAMILIES: dict[str, type[Model[Any]]] = {"glm_moe_dsa": Glm, "granitemoe": Granite, "olmoe": Olmoe}


def family_of(config: dict[str, Any], source: str) -> type[Model[Any]]:
    kind = config.get("model_type")
    if isinstance(kind, str) and kind in FAMILIES:
        return FAMILIES[kind]
    known = f"coli runs the Mixture-of-Experts families {', '.join(FAMILIES)}."
    if not isinstance(kind, str):
        raise ColiError(f"The config.json of {source} has no model_type. {known}")
    if "expert" in repr(config):
        raise ColiError(f"{source} is a {kind} model, which coli doesn't implement. {known}")
    raise ColiError(f"{source} is a dense model ({kind}), with no experts to stream. {known} Try llama.cpp.")


@dataclass(frozen=True)
class Family:
    model_class: type[Model[Any]]
    config: Any
    table: Table

    @classmethod
    def of(cls, content: dict[str, Any], name: str) -> "Family":
        model_class = family_of(content, name)
        try:
            config = model_class.config_class.parse(content)
        except ColiError as error:
            raise ColiError(f"{name}: {error}") from None
        return cls(model_class, config, model_class.tensors(config))
