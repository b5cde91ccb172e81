"""Network namespaces that are joined by a delay. It needs root, and TUN devices but not netem.

As a program it is the wire: it passes IP packets between the devices whose descriptors it is given.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path

_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001


def address(node: int) -> str:
    return f"10.77.0.{node + 1}"


def started(stack: ExitStack, *command: object, **options: object) -> subprocess.Popen:
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
    stack.callback(process.kill)
    return process


def namespaces(stack: ExitStack, nodes: int, delay: float) -> list[list[str]]:
    """For each node, what runs a command there. Node 0 is this process, which must have its own namespace."""
    prefixes, devices = [], []
    for node in range(nodes):
        devices.append(os.open("/dev/net/tun", os.O_RDWR))
        name, prefix = f"node{node}", []
        fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADERS))
        if node:
            holder = started(stack, "unshare", "--net", "sleep", "infinity").pid
            while Path(f"/proc/{holder}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
                time.sleep(0.01)
            subprocess.run(["ip", "link", "set", name, "netns", str(holder)], check=True)
            prefix = ["nsenter", f"--target={holder}", "--net"]
        for step in ("link set lo up", f"addr add {address(node)}/24 dev {name}", f"link set {name} up"):
            subprocess.run([*prefix, "ip", *step.split()], check=True)
        prefixes.append(prefix)
    started(stack, sys.executable, __file__, delay, *devices, pass_fds=devices)
    return prefixes


def relay(delay: float, devices: list[int]) -> None:
    under_way = deque()
    while True:
        patience = max(0, under_way[0][0] - time.perf_counter()) if under_way else None
        for device in select.select(devices, [], [], patience)[0]:
            packet = os.read(device, 1 << 16)
            if packet[0] >> 4 == 4 and 1 <= packet[19] <= len(
                devices
            ):  # IPv4, and the end of its destination
                under_way.append((time.perf_counter() + delay, devices[packet[19] - 1], packet))
        while under_way and under_way[0][0] <= time.perf_counter():
            os.write(*under_way.popleft()[1:])


if __name__ == "__main__":
    relay(float(sys.argv[1]), list(map(int, sys.argv[2:])))
