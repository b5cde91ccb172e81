"""What a file lies on, and its speed as the engine reads it: whole records, past the page cache."""

import errno
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import psutil

from coli.checkpoint.layout import ALIGNMENT, aligned
from coli.memory.arena import HUGE_PAGE, allocate
from coli.memory.direct import UncachedFile
from coli.memory.read_threads import ReadThreads
from coli.utils.files import existing_parent
from coli.utils.probe.mounts import Mount, read_mounts
from coli.utils.probe.sysfs import read_names, read_number

LARGE_READ_BYTES = 20_000_000  # to measure with, where no expert sets the size
_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|afs|ceph|lustre|gpfs|beegfs|webdav|fuse\.(sshfs|rclone|s3fs)"
)
_FROM_HOST = ("9p", "drvfs", "virtiofs", "vboxsf", "prl_fs", "fuse.vmhgfs-fuse", "fuse.grpcfuse", "fakeowner")
_VIRTUAL_DISK = re.compile(r"/virtio|/xvd|/loop\d|VMBUS|MSFT1000")  # they claim to spin, whatever is behind
_MOST_LAYERS = 8  # of encryption, volumes and RAID
# Sizes and queue depths. Drives differ in which they are fastest at.
_PEAK_READS = (20 << 20, 8), (20 << 20, 4), (4 << 20, 16), (1 << 20, 32)
_TRIAL_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Drive:
    """A fact that the system doesn't tell is False."""

    mount_point: str = ""
    file_system: str = "unknown"
    in_memory: bool = False  # reads measure RAM, and the files take it
    network: bool = False
    from_host: bool = False  # a folder shared into a virtual machine, like WSL's /mnt/c
    fuse: bool = False
    rotational: bool = False
    usb: bool = False

    @classmethod
    def of(cls, path: Path, root: Path = Path("/")) -> Self:
        """The path needn't exist. /proc and /sys are read below `root`."""
        path = _real(path)
        if not (mounts := [mount for mount in read_mounts(root) if path.is_relative_to(mount.point)]):
            return cls._portably(path)
        mount = max(reversed(mounts), key=lambda mount: len(mount.point.parts))
        disks = _disks(mount, root)
        return cls(
            mount_point=str(mount.point),
            file_system="drvfs" if "aname=drvfs" in mount.options else mount.kind,
            in_memory=mount.kind in ("tmpfs", "ramfs") or any(re.match(r"z?ram\d", d.name) for d in disks),
            network=bool(_NETWORK.fullmatch(mount.kind)),
            from_host=mount.kind in _FROM_HOST,
            fuse=mount.kind.partition(".")[0] in ("fuse", "fuseblk"),
            rotational=any(
                read_number(d / "queue/rotational") == 1 and not _VIRTUAL_DISK.search(str(d)) for d in disks
            ),
            usb=any(re.fullmatch(r"usb\d+", part) for disk in disks for part in disk.parts),
        )

    @classmethod
    def _portably(cls, path: Path) -> Self:
        with suppress(OSError, ValueError):
            holding = [
                part for part in psutil.disk_partitions(all=True) if path.is_relative_to(part.mountpoint)
            ]
            part = max(holding, key=lambda part: len(part.mountpoint))
            remote = bool(_NETWORK.fullmatch(part.fstype)) or "remote" in part.opts.split(",")
            return cls(part.mountpoint, part.fstype, network=remote, fuse="fuse" in part.fstype)
        return cls(network=path.drive.startswith("\\\\"))

    def __str__(self) -> str:
        facts = {
            "in RAM": self.in_memory,
            "over the network": self.network,
            "shared by the host": self.from_host,
            "through FUSE": self.fuse,
            "a spinning disk": self.rotational,
            "on USB": self.usb,
        }
        place = f"{self.file_system} at {self.mount_point}" if self.mount_point else "an unknown file system"
        return ", ".join([place, *(fact for fact, holds in facts.items() if holds)])


def _real(path: Path) -> Path:
    with suppress(OSError, ValueError):
        return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
    return path


def _disks(mount: Mount, root: Path) -> list[Path]:
    """The folders in /sys of the whole disks under a mount."""
    device = root / "sys/dev/block" / mount.device
    if not read_names(device):  # btrfs makes up a number of its own
        device = root / "sys/class/block" / _real(root / mount.source.lstrip("/")).name
    devices = [_real(device)] if mount.source.startswith("/dev/") else []
    for _ in range(_MOST_LAYERS):
        disks = [device.parent if read_number(device / "partition") else device for device in devices]
        devices = [
            lower
            for disk in disks
            for lower in [_real(disk / "slaves" / name) for name in read_names(disk / "slaves")] or [disk]
        ]
    return devices


def read_speed(
    files: Sequence[Path], size: int, seconds: float, threads: int = 4, direct: bool = True
) -> float:
    """Bytes a second, in reads of `size` from random places. It raises OSError if a file can't be read.

    On a drive that is `in_memory` this is the speed of RAM.
    """
    lengths = [path.stat().st_size for path in files]
    if not any(lengths):
        raise OSError(errno.EINVAL, "There is nothing to read", str(files[0]) if files else None)
    for path in files:
        _write_back(path, direct)

    def read_some(seed: int) -> float:
        rng, buffer, done = random.Random(seed), allocate(aligned(size)), 0
        buffer[::ALIGNMENT] = 0  # page faults are no part of a drive's speed
        began = time.perf_counter()
        while not done or time.perf_counter() - began < seconds:
            ((path, length),) = rng.choices(list(zip(files, lengths, strict=True)), lengths)
            start = rng.randrange(0, max(1, length - size), ALIGNMENT)
            with closing(UncachedFile(path, direct)) as file:
                if not file.direct:
                    _evict(path, start, len(buffer))
                if not (count := file.read_into(buffer, start)):
                    raise OSError(errno.EIO, "The file became shorter", str(path))
            done += count
        return done / (time.perf_counter() - began)

    pool = ReadThreads()  # an executor's threads would keep the process alive if the drive died under them
    try:
        return sum(pool.run([partial(read_some, seed) for seed in random.sample(range(1 << 30), threads)]))
    finally:
        pool.dismiss()


def peak_read_speed(files: Sequence[Path], seconds: float, room: int) -> float:
    """Each way to read gets so many seconds, and buffers of at most `room` bytes."""
    return max(read_speed(files, min(size, room // depth), seconds, depth) for size, depth in _PEAK_READS)


def empty_drive_speed(folder: Path, size: int, seconds: float, threads: int) -> float:
    """Of the drive where a model would be kept, from a file that is written for the purpose."""
    with tempfile.TemporaryDirectory(prefix=".coli-trial-", dir=existing_parent(folder)) as scratch:
        path, noise = Path(scratch, "trial"), np.random.default_rng(0)
        with path.open("wb") as file:
            for _ in range(max(_TRIAL_FILE_BYTES, 4 * size) >> 22):
                file.write(noise.bytes(1 << 22))  # which no drive can compress
            file.flush()
            os.fsync(file.fileno())
        return read_speed([path], size, seconds, threads)


def _write_back(path: Path, direct: bool) -> None:
    """The page cache won't let go of a file that was just copied until its pages are on the drive."""
    if sys.platform == "linux":
        with closing(UncachedFile(path, direct)) as trial, path.open("rb") as file, suppress(OSError):
            if not trial.direct:
                os.fdatasync(file.fileno())


def _evict(path: Path, start: int, size: int) -> None:
    if sys.platform == "linux":
        lead = start % HUGE_PAGE  # the cache keeps any of its large pages that is only partly in the range
        length = lead + size + -(lead + size) % HUGE_PAGE
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), start - lead, length, os.POSIX_FADV_DONTNEED)
