import os
import signal

import pytest

import tokenstorm


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_ends_the_callers_loop(number, resources, serve, tmp_path):
    async def handler(exchange):
        if server.load == [exchange]:
            os.kill(os.getpid(), number)
        await exchange.stream()

    server = serve(handler)
    scenario = {"target": {"url": server.url}, "load": {"concurrency": 1, "duration": 100}}
    with pytest.raises(KeyboardInterrupt, match=f"saved in {tmp_path}/first"):
        for name in ("first", "second"):
            tokenstorm.run(scenario, f"output.dir={tmp_path}/{name}", prompts=["a b"])
    assert os.listdir(tmp_path) == ["first"]
    assert tokenstorm.load(tmp_path / "first").summary["state"] == "interrupted"
