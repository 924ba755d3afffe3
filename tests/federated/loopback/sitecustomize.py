"""Keeps NVFlare on loopback: it binds all interfaces to find ports, and connects out to learn its address."""

import socket

bind, connect = socket.socket.bind, socket.socket.connect


def on_loopback(call):
    def pinned(self, address):
        return call(self, ("127.0.0.1", address[1]) if self.family == socket.AF_INET else address)

    return pinned


socket.socket.bind, socket.socket.connect = on_loopback(bind), on_loopback(connect)
