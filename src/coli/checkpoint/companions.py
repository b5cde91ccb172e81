"""A container's copies of its source's config, tokenizer and template."""

from itertools import count
from pathlib import Path

from coli.checkpoint.files import FETCH_AGAIN, unreadable, write_atomically
from coli.progress import Progress

CONFIG, QUANTIZATION_CONFIG = "config.json", "hf_quant_config.json"
# What a container keeps of its source besides the weights. The Python files are only read, for their wording.
COMPANIONS = (
    CONFIG,
    QUANTIZATION_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "encoding_k3.py",
    "encoding/encoding_dsv4.py",
)


def found_in(folder: Path) -> list[Path]:
    return [folder / name for name in COMPANIONS if (folder / name).exists()]


def name_of(original: Path) -> str:
    """Its path within a model's folder."""
    return next((name for name in COMPANIONS if original.match(name)), original.name)


def _content(original: Path) -> bytes:
    try:
        return original.read_bytes()
    except OSError as error:
        raise unreadable(original, error, FETCH_AGAIN) from error


def outdated(originals: list[Path], folder: Path) -> list[Path]:
    """The originals of which the folder has no exact copy."""
    copies = ((path, folder / name_of(path)) for path in originals)
    return [path for path, copy in copies if not copy.exists() or copy.read_bytes() != _content(path)]


def restore(original: Path, folder: Path, progress: Progress) -> None:
    content, copy = _content(original), folder / name_of(original)
    copy.parent.mkdir(exist_ok=True)
    if copy.exists():
        set_aside(copy, progress)
    write_atomically(copy, content)


def set_aside(copy: Path, progress: Progress) -> None:
    """Damage can't be told from an edit, so neither is thrown away."""
    names = (f"{copy.name}.edited" + (f".{n}" if n > 1 else "") for n in count(1))
    kept = next(path for path in map(copy.with_name, names) if not path.exists())
    copy.replace(kept)
    progress.notice(f"{copy} differed from the source, which now applies. Yours is kept as {kept.name}.")
