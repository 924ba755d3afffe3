"""Hosts for tests: network namespaces on one bridge, which is in a namespace of its own."""

import contextlib
import os
import shutil
import subprocess

import pytest


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True)


class Network:
    def __init__(self):
        self.switch = f"wp{os.getpid()}"

    def namespace(self, host):
        return f"{self.switch}-{host}"

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def inside(self, host):
        """The start of a command that runs on `host`."""
        return ["ip", "netns", "exec", self.namespace(host)]

    def cut(self, host):
        """Drop the host's packets, with no sign of that on its side."""
        ip("-n", self.switch, "link", "set", f"port{host}", "nomaster")


@contextlib.contextmanager
def hosts(count):
    network = Network()
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", network.switch]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("-n", network.switch, "link", "add", "name", "lan", "up", "type", "bridge")
        for host in range(count):
            space, port = network.namespace(host), f"port{host}"
            ip("netns", "add", space)
            ip("-n", network.switch, "link", "add", port, "type", "veth", "peer", "eth0", "netns", space)
            ip("-n", network.switch, "link", "set", port, "master", "lan", "up")
            ip("-n", space, "address", "add", f"{network.address(host)}/24", "dev", "eth0")
            ip("-n", space, "link", "set", "eth0", "up")
            ip("-n", space, "link", "set", "lo", "up")
        yield network
    finally:
        for space in [network.switch, *map(network.namespace, range(count))]:
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)
