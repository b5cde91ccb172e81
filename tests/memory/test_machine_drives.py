import os
from pathlib import Path

import psutil
import pytest
from fake_machine import write

from coli.memory.drives import Drive, read_speed

MOUNTS = r"""
20 1 259:2 / / rw shared:1 - ext4 /dev/nvme0n1p2 rw
21 20 0:30 / /fake/ram rw - ext4 /dev/covered rw
22 21 0:31 / /fake/ram rw - tmpfs tmpfs rw,size=4k
23 20 0:32 / /fake/c rw,noatime - 9p C:\134 rw,aname=drvfs;path=C:\;uid=1000
24 20 0:33 / /fake/my\040share rw - nfs4 server:/models rw,vers=4.2
25 20 0:34 / /fake/ssh rw - fuse.sshfs me@server: rw
26 20 253:0 / /fake/crypt rw - xfs /dev/mapper/crypt rw
27 20 0:35 / /fake/btrfs rw - btrfs /dev/sda1 rw
28 20 254:0 / /fake/virtual rw - ext4 /dev/vda rw
"""
USB_DISK, VIRTUAL_DISK = "devices/pci0/usb2/2-1/block/sda", "devices/pci0/virtio1/block/vda"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("root"), {"proc/self/mountinfo": MOUNTS})
    facts = {
        "devices/pci0/nvme0n1/queue/rotational": 0,
        "devices/pci0/nvme0n1/nvme0n1p2/partition": 2,
        f"{USB_DISK}/queue/rotational": 1,
        f"{USB_DISK}/sda1/partition": 1,
        f"{VIRTUAL_DISK}/queue/rotational": 1,
    }
    write(root / "sys", facts)
    links = {
        "dev/block/259:2": "devices/pci0/nvme0n1/nvme0n1p2",
        "dev/block/253:0": "devices/virtual/dm-0",
        "dev/block/254:0": VIRTUAL_DISK,
        "devices/virtual/dm-0/slaves/sda1": f"{USB_DISK}/sda1",
        "class/block/sda1": f"{USB_DISK}/sda1",
    }
    for name, target in links.items():
        (root / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "sys" / name).symlink_to(root / "sys" / target)
    return root


@pytest.mark.parametrize(
    ("folder", "facts"),
    [
        ("/fake/ramble", "ext4 at /"),
        ("/fake/ram", "tmpfs at /fake/ram, in RAM"),
        ("/fake/c", "drvfs at /fake/c, shared by the host"),
        ("/fake/my share", "nfs4 at /fake/my share, over the network"),
        ("/fake/ssh", "fuse.sshfs at /fake/ssh, over the network, through FUSE"),
        ("/fake/crypt", "xfs at /fake/crypt, a spinning disk, on USB"),
        ("/fake/btrfs", "btrfs at /fake/btrfs, a spinning disk, on USB"),
        ("/fake/virtual", "ext4 at /fake/virtual"),
    ],
)
def test_what_a_file_lies_on(root, folder, facts):
    assert str(Drive.of(Path(folder, "model", "file"), root)) == facts


def test_without_a_table_of_mounts_psutil_answers(tmp_path):
    assert Drive.of(Path("/proc/self"), root=tmp_path).file_system == "proc"


@pytest.mark.parametrize("direct", [True, False])
def test_the_page_cache_is_not_measured(tmp_path, direct):
    (path := tmp_path / "fresh").write_bytes(os.urandom(1 << 20))  # so it is cached, and dirty
    with path.open("rb") as file:
        before = psutil.Process().io_counters().read_bytes
        read_speed([path], 1 << 20, 0, threads=1, direct=direct)
        from_drive = psutil.Process().io_counters().read_bytes - before
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.read()
    if psutil.Process().io_counters().read_bytes == before:
        pytest.skip("this file system's reads are not counted")
    assert from_drive >= 1 << 20


def test_empty_files_are_an_error(tmp_path):
    (path := tmp_path / "empty").touch()
    with pytest.raises(OSError, match="nothing to read"):
        read_speed([path], 4096, 0)
