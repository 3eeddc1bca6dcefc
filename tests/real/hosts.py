"""Several hosts on one machine: network namespaces on a bridge, with no route to anywhere else."""

import ctypes
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def enter(self):
        """The words that put a command on this host."""
        return ["nsenter", f"--net=/run/netns/{self.name}"]

    def make(self, maker):
        """A socket stays on the host of the thread that made it."""

        def there():
            with Path(f"/run/netns/{self.name}").open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(os.strerror(ctypes.get_errno()))
            return maker()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(there).result()

    @contextmanager
    def cut_off_from(self, other):
        """Packets vanish, as in a partition: neither side is told."""
        ways = (self, other), (other, self)
        for here, there in ways:
            nowhere = "lladdr", "02:00:00:00:00:01", "dev", "eth0", "nud", "permanent"
            ip("-n", here.name, "neighbour", "replace", there.address, *nowhere)
        try:
            yield
        finally:
            for here, there in ways:
                ip("-n", here.name, "neighbour", "delete", there.address, "dev", "eth0")


@contextmanager
def hosts(count):
    names = [f"replayer-{secrets.token_hex(3)}-{number}" for number in range(count + 1)]
    switch, made = names[0], []
    try:
        for name in names:
            ip("netns", "add", name)
            made.append(name)
        ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        found = [Host(name, f"10.77.0.{number}") for number, name in enumerate(names[1:], 1)]
        for number, host in enumerate(found):
            ip("-n", host.name, "link", "add", "eth0", "type", "veth", "peer", f"port{number}", "netns", switch)
            ip("-n", switch, "link", "set", f"port{number}", "master", "switch", "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            for device in "lo", "eth0":
                ip("-n", host.name, "link", "set", device, "up")
        yield found
    finally:
        for name in made:
            ip("netns", "delete", name)
