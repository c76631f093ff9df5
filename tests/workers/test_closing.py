"""How a connection ends, on both transports. The server has blocking sockets, so it reads on cue."""

import re
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
import trustme

from tests.support.server import token
from tests.workers.test_receiver import send
from workers.model.target import Limits


@contextmanager
def server(handle, scheme="http"):
    """`handle` is given each connection in turn."""

    def accept():
        with suppress(OSError):
            while True:
                with door.accept()[0] as sock:
                    handle(sock)

    with socket.create_server(("127.0.0.1", 0)) as door:
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        yield SimpleNamespace(url=f"{scheme}://127.0.0.1:{door.getsockname()[1]}")
        door.shutdown(socket.SHUT_RDWR)
        thread.join(10)


def read_request(sock):
    """Whether a whole one came."""
    data = b""
    while more := sock.recv(65536):
        head, _, body = (data := data + more).partition(b"\r\n\r\n")
        if (length := re.search(rb"Content-Length: (\d+)", head)) and len(body) == int(length[1]):
            return True
    return False


@pytest.mark.parametrize("pause_s", [0, 0.05])
@pytest.mark.parametrize(
    ("body", "status"), [(token("a", "stop"), "ok"), (token("a"), "truncated")], ids=["ok", "cut"]
)
def test_close_notify_ends_a_response_that_has_no_length(transport, body, status, pause_s):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)

    def handle(plain):
        with context.wrap_socket(plain, server_side=True) as sock, suppress(OSError):
            read_request(sock)
            sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + body.encode())
            time.sleep(pause_s)
            sock.unwrap()  # which sends close_notify, and waits for ours

    with server(handle, "https") as it:
        options = {"in_turn": True, "insecure": True, "limits": Limits(idle_s=10)}
        _, records = send(it, 2, transport, **options)
    assert [record["status"] for record in records] == [status] * 2
