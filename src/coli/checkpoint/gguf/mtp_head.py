"""Finding the file that holds a model's MTP head."""

from contextlib import suppress

from coli.checkpoint.gguf.architectures import architecture_of
from coli.checkpoint.gguf.files import Gguf
from coli.utils.errors import ColiError

_PATTERNS = "dspark-*.gguf", "mtp-*.gguf"  # llama.cpp's names, the better drafter first


def mtp_head_beside(gguf: Gguf) -> Gguf | None:
    """In the model's folder, or one up, since publishers give each large quantisation a folder.

    A folder may hold other models' heads, and downloads in progress. A head only drafts, so passing one
    over, or taking that of a sibling of the same sizes, changes no output.
    """
    if not lacks_mtp_head(gguf):
        return None
    folder = gguf.path.absolute().parent
    for path in (p for place in (folder, folder.parent) for n in _PATTERNS for p in sorted(place.glob(n))):
        with suppress(ColiError, OSError):
            if drafts_for(head := Gguf.open(path), gguf):
                return head
    return None


def lacks_mtp_head(gguf: Gguf) -> bool:
    return architecture_of(gguf).drafts and not any(".nextn." in name for name in gguf.tensors)


def drafts_for(head: Gguf, gguf: Gguf) -> bool:
    named = isinstance(head.metadata.get("general.architecture"), str)
    return named and architecture_of(gguf).drafts_for(head, gguf)
