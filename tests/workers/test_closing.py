"""How a connection ends, on both transports. The server has blocking sockets, so it reads on cue."""

import asyncio
import re
import select
import socket
import ssl
import struct
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count
from types import SimpleNamespace

import pytest
import trustme

from tests.support.server import DONE, token
from tests.workers.test_decoder import chunked
from tests.workers.test_receiver import send
from workers.client.polling import ticker_for
from workers.model.target import Limits
from workers.transport import connection
from workers.transport.receiver import Receiver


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


ANSWER = chunked(token("a", "stop") + DONE)


def outcomes(handle, requests, transport):
    with server(handle) as it:
        _, records = send(it, requests, transport, in_turn=True)
    return [(record["status"], record["retries"]) for record in records]


@pytest.mark.parametrize(
    ("how", "after_s"),
    [("close", 0), ("close", 0.001), ("close", 0.2), ("shutdown", 0), ("reset", 0.2)],
)
def test_a_request_that_was_read_and_then_dropped_is_a_failure(transport, how, after_s):
    seen = count(1)

    def handle(sock):
        while read_request(sock) and next(seen) % 3:
            sock.sendall(ANSWER)
        time.sleep(after_s)
        if how == "shutdown":
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        elif how == "reset":
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    assert outcomes(handle, 6, transport) == [("ok", 0), ("ok", 0), ("truncated", 0)] * 2


@pytest.mark.parametrize("shutdown", [False, True])
def test_a_close_that_left_the_request_unread_costs_one_retry(transport, shutdown, monkeypatch):
    for limit in (
        "_EXPECTED_RESET_NS",
        "_SOON_NS",
    ):  # so that a slow machine cannot make the close late
        monkeypatch.setattr(connection, limit, 10**10)

    def handle(sock):
        read_request(sock)
        sock.sendall(ANSWER)
        select.select([sock], [], [], 10)
        if shutdown:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            time.sleep(0.01)

    assert outcomes(handle, 3, transport) == [("ok", 0), ("ok", 1), ("ok", 1)]


def test_a_close_that_crossed_the_request_is_known_however_late_we_see_it():
    """As from a distant server: its FIN left before our bytes arrived."""
    receiver = Receiver()
    with socket.create_server(("127.0.0.1", 0)) as door:
        ours = receiver.add(socket.create_connection(door.getsockname()), "peer", None)
        door.accept()[0].close()
    select.select([ours.socket], [], [], 10)
    sent_ns = ours.send(b"a request")
    ours.open_until_ns = sent_ns + 5 * 10**9
    assert ours.closed_unread(sent_ns)
    receiver.close()


def test_llamacpps_connection_is_not_used_again_after_a_stream(transport):
    def handle(sock):
        read_request(sock)
        sock.sendall(ANSWER.replace(b"OK\r\n", b"OK\r\nServer: llama.cpp\r\n"))
        read_request(sock)  # as a tunnel would, before the server's close reaches it

    assert outcomes(handle, 3, transport) == [("ok", 0)] * 3


def test_a_transport_is_safe_to_use_after_it_is_closed(transport):
    async def close_twice():
        ticker, (ours, theirs) = ticker_for(compiled=transport == "compiled"), socket.socketpair()
        reader = ticker.reader
        with ours, theirs:
            added = reader.add(ours, "peer", None)
            ticker.stop()
            reader.close()
            reader.close()
            assert (reader.catch_up(time.monotonic_ns()), added.closed) == (False, True)
            added.listen(None)
            reader.drop(added)
            assert not added.take_reads().data
            with pytest.raises(OSError, match="closed"):
                reader.add(theirs, "peer", None)
            if transport == "compiled":
                reader.set_alarm(0)
                added.send_at(b"a request", 0)
                assert reader.cpu_ns() == reader.cpu_ns()

    asyncio.run(close_twice())
