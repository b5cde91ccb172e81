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
    architecture, folder = architecture_of(gguf), gguf.path.absolute().parent
    if not architecture.drafts or any(".nextn." in name for name in gguf.tensors):
        return None
    for path in (p for place in (folder, folder.parent) for n in _PATTERNS for p in sorted(place.glob(n))):
        with suppress(ColiError, OSError):
            head = Gguf.open(path)
            named = isinstance(head.metadata.get("general.architecture"), str)
            if named and architecture.drafts_for(head, gguf):
                return head
    return None
