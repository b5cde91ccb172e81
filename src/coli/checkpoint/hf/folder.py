"""The folder of a published checkpoint: its config, and which of its files hold weights."""

from pathlib import Path
from typing import Any

from coli.checkpoint.sidecars import CONFIG
from coli.utils.errors import ColiError
from coli.utils.files import FETCH_AGAIN, USE_SAFETENSORS, read_json, refuse_foreign

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def read_config(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        with folder.open("rb") as file:
            refuse_foreign(folder, file.read(32))
        raise ColiError(
            f"{folder} is a file, and no GGUF. Give a GGUF, or a folder with {CONFIG} and the weights."
        )
    if not (folder / CONFIG).exists():
        require_safetensors(str(folder), [path.name for path in folder.iterdir()])
    return read_json(folder / CONFIG, "Copy it from where the model came from.")


def is_synthetic(folder: Path) -> bool:
    return read_json(folder / CONFIG).get("coli_synthetic") is True


def require_safetensors(source: str, names: list[str]) -> None:
    if any(name.endswith(".safetensors") or name == INDEX for name in names):
        return
    if any(name.endswith(".gguf") for name in names):
        raise ColiError(f"{source} holds GGUF files, and no safetensors. Give the one that is the model.")
    if any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        raise ColiError(f"{source} holds only pickled PyTorch weights. {USE_SAFETENSORS}")
    raise ColiError(f"{source} holds no .safetensors weights. Give the folder or hub id of a whole model.")


def weight_map(folder: Path, names: list[str]) -> dict[str, str]:
    if SINGLE_FILE in names or INDEX not in names:
        return {}
    shards: Any = read_json(folder / INDEX).get("weight_map")
    named = isinstance(shards, dict) and all(isinstance(file, str) for file in shards.values())
    if not (named and all(Path(file).name == file for file in set(shards.values()))):
        raise ColiError(f"{folder / INDEX} should map each tensor to a file in its own folder. {FETCH_AGAIN}")
    return dict(shards)


def weight_files(folder: Path, names: list[str], unused: tuple[str, ...] = ()) -> list[str]:
    """Which of a model's files hold weights that aren't `unused`. Only the index need be in `folder` yet."""
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    listed = {file for tensor, file in weight_map(folder, names).items() if not tensor.startswith(unused)}
    return sorted(listed or (n for n in names if n.endswith(".safetensors") and not n.startswith(".")))
