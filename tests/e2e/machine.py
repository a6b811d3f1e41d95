"""Disks and networks of the tests' own, which can be made to fail. They take root."""

import contextlib
import fcntl
import os
import random
import select
import struct
import subprocess
import threading

import pytest

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(os.path.exists, ["/dev/loop-control", "/dev/net/tun"])),
    reason="it takes root, loop devices and tunnels",
)


def sh(*words):
    subprocess.run(list(map(str, words)), check=True)


class Disk:
    """A file system at `disk`, in an image of its own."""

    def __init__(self, rig, kind="ext4", mebibytes=512):
        self.path, self.image, self.kind = rig.dir / "disk", rig.dir / "disk.img", kind
        self.path.mkdir()
        sh("truncate", "--size", f"{mebibytes}M", self.image)
        sh(f"mkfs.{kind}", "-q", self.image)
        self.mount()
        rig.closers.append(self)

    def mount(self):
        """Through a new device, since a mount namespace that was made meanwhile keeps the old one."""
        device = subprocess.check_output(["losetup", "--find", "--show", self.image], text=True).strip()
        sh("mount", *["-o", "nouuid"] * (self.kind == "xfs"), device, self.path)
        sh("losetup", "--detach", device)

    def fail(self):
        """Forgets all that is not synced, and fails each call from now on."""
        shutdown, no_log_flush = 0x8004587D, 2
        root = os.open(self.path, os.O_RDONLY)
        fcntl.ioctl(root, shutdown, struct.pack("I", no_log_flush))
        os.close(root)

    def remount(self):
        sh("umount", self.path)
        self.mount()

    def fill(self):
        with open(self.path / "filler", "wb", buffering=0) as filler:
            for size in (1 << 20, 1 << 10):
                with contextlib.suppress(OSError):
                    while filler.write(bytes(size)):
                        pass

    def close(self):
        sh("umount", "--lazy", self.path)
        self.image.unlink()


class Link:
    """Two network namespaces, at 192.0.2.1 and 192.0.2.2, whose packets pass through this process."""

    def __init__(self, rig):
        self.names, self.ends = [f"edge-agent-{os.getpid()}-{side}" for side in (1, 2)], []
        #: The share of each side's packets that is lost.
        self.loss, self.dropped, self.stopping = [0, 0], 0, threading.Event()
        for side, name in enumerate(self.names, 1):
            set_interface, tun_without_info, device = 0x400454CA, 0x1001, f"ea{os.getpid()}-{side}"
            self.ends.append(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(self.ends[-1], set_interface, struct.pack("16sH", device.encode(), tun_without_info))
            sh("ip", "netns", "add", name)
            sh("ip", "link", "set", device, "netns", name)
            sh("ip", "-n", name, "address", "add", f"192.0.2.{side}/24", "dev", device)
            sh("ip", "-n", name, "link", "set", device, "up")
        self.thread = threading.Thread(target=self.carry)
        self.thread.start()
        rig.closers.append(self)

    def carry(self):
        chance = random.Random(1)
        while not self.stopping.is_set():
            for end in select.select(self.ends, [], [], 0.1)[0]:
                packet, side = os.read(end, 65536), self.ends.index(end)
                if chance.random() < self.loss[side]:
                    self.dropped += 1
                    continue
                with contextlib.suppress(OSError):
                    os.write(self.ends[1 - side], packet)

    def close(self):
        self.stopping.set()
        self.thread.join()
        for name, end in zip(self.names, self.ends, strict=True):
            os.close(end)
            sh("ip", "netns", "delete", name)
