"""Whatever a server writes, and however it cuts it up, both transports make the same record."""

import asyncio
import ssl

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import DONE, token, usage
from tests.support.transports import need_compiled
from tests.workers.test_decoder import chunked, cut
from tests.workers.test_decoder import decode as decode_whole
from tests.workers.test_receiver import send
from tests.workers.test_repeats import ODD

SAME = "status http_status error finish_reason answer input_tokens output_tokens output_text"
EVENTS = st.lists(
    st.text('ab é\\"', min_size=1, max_size=3).map(token)
    | st.sampled_from([token("x" * 600), token("y" * 40_000)])
    | st.sampled_from(ODD),
    max_size=12,
)


@pytest.mark.parametrize("encrypted", [False, True])
def test_both_make_the_same_record(serve, encrypted):
    need_compiled()
    context, writes = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)

    async def handler(exchange):
        for data in writes:
            exchange.writer.write(data)
            await asyncio.sleep(0.002)
        exchange.writer.close()

    server = serve(handler, tls=context if encrypted else None)

    @settings(max_examples=40)
    @given(EVENTS, st.booleans(), st.lists(st.integers(0, 3000), max_size=6), st.booleans())
    def check(events, finished, cuts, cut_short):
        ending = [token("z", "stop"), usage(3, len(events) + 1), DONE] * finished
        response = chunked(token("a"), *events, *ending)
        response = response[:-40] if cut_short else response
        writes[:] = cut(response, cuts)
        python, compiled = (
            send(server, 1, transport, insecure=True)[1][0] for transport in ("python", "compiled")
        )
        assert [python[name] for name in SAME.split()] == [compiled[name] for name in SAME.split()]
        assert compiled["status"] == decode_whole(response).outcome[0]

    check()
