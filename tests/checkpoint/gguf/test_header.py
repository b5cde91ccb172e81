"""Headers, split files, and the refusal of bad ones."""

import os
import struct
import subprocess
import sys

import gguf
import gguf_files
import numpy as np
import pytest

import coli
from coli.checkpoint.gguf.files import Gguf
from coli.checkpoint.gguf.finding import find_gguf
from coli.checkpoint.gguf.header import parse_header
from coli.utils.errors import ColiError


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name="a", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def file(keys=(), tensors=(), version=3):
    counts = struct.pack("<IQQ", version, len(tensors), len(keys))
    return b"GGUF" + counts + b"".join([*keys, *tensors]) + bytes(1000)


def of_every_kind(writer):
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float64"):
        getattr(writer, f"add_{kind}")(f"a.{kind}", -7 if kind.startswith("int") else 7)
    writer.add_bool("a.bool", True)
    writer.add_array("a.floats", [0.5, 2.0])
    writer.add_array("a.words", [f"wörd {n}" for n in range(9000)])  # beyond the first reads
    writer.add_custom_alignment(128)


def test_it_reads_what_the_package_does(tmp_path):
    path = gguf_files.write(tmp_path / "a.gguf", layers=1, experts=2, change=of_every_kind)
    ours, theirs = Gguf.open(path), gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF")}
    assert {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in ours.metadata.items()} == fields
    assert [(t.name, t.shape, t.type.name, t.offset, t.size) for t in ours.tensors.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type.name, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]


BAD = {
    "is empty": b"",
    "is not a GGUF": b"<html>Not found</html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1",
    "version 1.*newer conversion": file(version=1),
    "version 4.*Upgrade coli": file(version=4),
    "big-endian": file(version=3 << 24),
    "ends inside its header": file([key("a", 8, text("x" * 5000))])[:3000],
    "tensors, and the limit is 100,000": b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0),
    "keys, and the limit is 100,000": b"GGUF" + struct.pack("<IQQ", 3, 0, 10**6),
    "over the limit of 100 MB": file([key("a", 8, struct.pack("<Q", 2**64 - 1))]),
    "would be over the limit": file([key("a", 9, struct.pack("<IQ", 12, 2**62))]),
    "strings, and the limit is 4,000,000": file([key("a", 9, struct.pack("<IQ", 8, 10**7))]),
    "array of arrays": file([key("a", 9, struct.pack("<IQ", 9, 1) * 1000)]),
    "unknown type 13": file([key("a", 13, b"")]),
    "the key 'a' twice": file([key("a", 0, b"1")] * 2),
    "alignment is no power": file([key("general.alignment", 4, struct.pack("<I", 48))]),
    "its alignment": file([key("general.alignment", 8, text("32"))]),
    "5 dimensions": file(tensors=[tensor(shape=(1,) * 5)]),
    r"shape \(33,\) in Q8_0": file(tensors=[tensor(shape=(33,), kind=8)]),
    "can't have the shape": file(tensors=[tensor(shape=(0, 2**40, 2**40))]),
    "can't lie at the offset 7": file(tensors=[tensor(offset=7)]),
    "shorter than its header says": file(tensors=[tensor(offset=2**50)]),
    "'b' overlaps": file(tensors=[tensor(), tensor("b", offset=96)]),
    "'a' a second time": file(tensors=[tensor(), tensor(offset=128)]),
    "IQ4_KS .*ik_llama.cpp.*Choose another": file(tensors=[tensor(kind=144)]),
    "doesn't read: 65 ": file(tensors=[tensor(kind=65)]),
    r"'\\x1b\[2J'": file(tensors=[tensor("\x1b[2J", kind=65)]),
    "split.count is no count": file([key("split.count", 6, bytes(4))]),
    "names no architecture": file(),
    r"dense model \('llama'\)": file([key("general.architecture", 8, text("llama"))], [tensor()]),
    "architecture 'grok'": file([key("general.architecture", 8, text("grok"))], [tensor("a_exps")]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_its_cause(tmp_path, message):
    (path := tmp_path / "bad.gguf").write_bytes(BAD[message])
    with pytest.raises(ColiError, match=f"bad.gguf .*{message}"):
        coli.load(path)


def test_a_file_cut_anywhere_is_refused_as_cut(tmp_path):
    content = (path := gguf_files.write(tmp_path / "a.gguf", layers=1, experts=2)).read_bytes()
    for size in [*range(60), *range(60, 8000, 97), len(content) - 1]:
        with pytest.raises(ColiError, match="cut off"):
            parse_header(lambda start, count: content[start : start + count], size, path)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limit on memory")
def test_mutations_are_refused_or_open(tmp_path):
    import header_mutations

    outcomes = header_mutations.outcomes_of(tmp_path, 400)
    assert outcomes["opened"] > 20 and outcomes["refused"] > 200


@pytest.fixture
def parts(tmp_path):
    gguf_files.write(tmp_path / "a.gguf", layers=1, experts=2, in_a_part=5)
    return sorted(tmp_path.glob("*.gguf"))


def test_any_part_leads_to_all(parts):
    assert len(parts) == 4
    for part in parts:
        found = Gguf.open(part)
        assert found.paths == parts and found.tensors.keys() == gguf_files.shapes(layers=1).keys()
        assert found.metadata["general.architecture"] == "granitemoe"


def test_parts_that_are_missing_or_misplaced(parts, tmp_path):
    def refused(message, path=parts[0]):
        with pytest.raises(ColiError, match=message):
            Gguf.open(path)

    refused(
        "part 3 of 4, but its name.*MODEL-00001-of-00004", renamed := parts[2].rename(tmp_path / "b.gguf")
    )
    refused("00003-of-00004.gguf is missing. It is a part of a-00001")
    parts[2].write_bytes(parts[1].read_bytes())
    refused("00003-of-00004.gguf says that it is part 2 of 4")
    renamed.replace(parts[2])
    (other := tmp_path / "other").mkdir()
    gguf_files.write(other / "a.gguf", layers=1, experts=2, in_a_part=5, fused=True)
    (other / parts[3].name).replace(parts[3])
    refused("12 tensors instead of 13")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.gguf")
    with pytest.raises(ColiError, match="is not a file"):
        coli.load(tmp_path / "a.gguf")


def test_links_lead_to_the_other_parts_by_their_names(parts, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for number, part in enumerate(parts):
        part.symlink_to(part.rename(blobs / f"{number:064}"))
    (alias := blobs / "favourite").symlink_to(parts[1])
    for name in (parts[0], tmp_path, alias):
        assert Gguf.open(find_gguf(name)).paths == parts


def test_a_folder_stands_for_its_only_model(tmp_path):
    assert find_gguf(tmp_path) is None
    for name in ("sha256-0f", "mmproj-F16.gguf", "mtp-a.gguf", "._sha256-0f"):
        (tmp_path / name).write_bytes(file())
    (tmp_path / "config.json").write_text("{}")
    assert find_gguf(tmp_path) == tmp_path / "sha256-0f"
    (tmp_path / "b c.gguf").write_bytes(file())
    with pytest.raises(ColiError, match=r"2 GGUF models: b c.gguf, sha256-0f. Give one, as in '.*b c.gguf'"):
        find_gguf(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert find_gguf(tmp_path) is None


def test_a_download_beside_a_model_is_no_second_one(tmp_path):
    for name in ("a.gguf", "b.gguf.downloadInProgress"):
        (tmp_path / name).write_bytes(file())
    assert find_gguf(tmp_path) == tmp_path / "a.gguf"


def test_a_repositorys_folder_stands_for_the_quantisation_in_a_folder_of_its_own(tmp_path):
    def add(quant):
        (tmp_path / quant).mkdir()
        for number in (1, 2):
            (tmp_path / quant / f"a-0000{number}-of-00002.gguf").write_bytes(file())

    (tmp_path / "mmproj-F16.gguf").write_bytes(file())
    add("Q2_K")
    assert find_gguf(tmp_path) == tmp_path / "Q2_K/a-00001-of-00002.gguf"
    add("Q8_0")
    with pytest.raises(ColiError, match=r"2 GGUF models: Q2_K.a-00001-of-00002\.gguf, Q8_0"):
        find_gguf(tmp_path)


@pytest.mark.parametrize("given", ["", "a b.gguf.part1of12", "a b.gguf.part2of12"])
def test_the_command_that_is_shown_joins_a_files_pieces(tmp_path, given):
    content = file()
    for number, piece in enumerate(
        [content[:4], *(bytes([byte]) for byte in content[4:14]), content[14:]], 1
    ):
        (tmp_path / f"a b.gguf.part{number}of12").write_bytes(piece)
    with pytest.raises(ColiError, match="only a piece of a GGUF") as refusal:
        coli.load(tmp_path / given)
    subprocess.run(["bash", "-c", str(refusal.value).split("`")[1]], check=True)
    assert find_gguf(tmp_path).read_bytes() == content


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(ColiError, match=r"There is no file models/a\.gguf"):
        coli.load("models/a.gguf")
