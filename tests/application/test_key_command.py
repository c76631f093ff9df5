"""Keys that come from a command, against a server that takes only the newest."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from tests.application.test_answers import findings
from tests.support.server import DONE, token, usage

MINT = """
import pathlib, sys
count = pathlib.Path(sys.argv[1])
with count.open("a") as file:
    file.write("x")
if (serial := count.stat().st_size) > int(sys.argv[2]):
    sys.exit(f"login expired for canary-key-{sys.argv[2]}-end")
print(f"canary-key-{serial}-end")
"""


@pytest.fixture
def command(tmp_path):
    (script := tmp_path / "mint.py").write_text(MINT)

    def command(most=1000):
        words = [sys.executable, "-S", str(script), str(tmp_path / "count"), str(most)]
        return f"target.api_key_command={json.dumps(words)}", "target.api_key_refresh=0.5"

    return command


def serial_of(exchange):
    return int(exchange.headers["authorization"].split("-")[2])


def saved_and_said(result, capfd):
    files = [path for path in Path(result.dir).rglob("*") if path.is_file()]
    texts = [path.read_bytes().decode(errors="replace") for path in files]
    return "".join([*texts, result.records.to_csv(), result.text, *capfd.readouterr()])


def test_new_keys_reach_every_client_and_no_file_or_log(run, serve, command, capfd, tmp_path):
    async def echoing(exchange):
        """Its third request from each stream waits for the sixth key, whenever that is made."""
        key = exchange.headers["authorization"]
        if "probe" in exchange.id:
            await exchange.stream()
            return
        while exchange.index in (4, 5) and (tmp_path / "count").stat().st_size < 6:
            await asyncio.sleep(0.05)
        if exchange.index % 3 == 1:
            exchange.reply(400, {"error": f"no: {key}"})
            return
        exchange.head()
        exchange.write(token(key, "stop") + usage(4, 1) + DONE)
        exchange.end()

    keys = "load={concurrency: 2, requests: 12}", "cluster.clients=2", "output.text=true"
    result = run(server := serve(echoing), *command(), *keys, page=True)
    sent = {each.id: serial_of(each) for each in server.load}
    lasts = result.records.sort_values("sent_ns").groupby("client")["request_id"].last()
    assert [sent[name] >= 3 for name in lasts] == [True, True]
    assert "canary-key" not in saved_and_said(result, capfd)


def test_a_command_that_fails_gives_its_own_error_before_any_load(run, serve, command):
    with pytest.raises(InputError, match="exited with 1: login expired"):
        run(server := serve(), *command(0))
    assert not server.seen


@pytest.mark.slow
def test_a_command_that_fails_later_leaves_the_last_key_in_use(run, serve, command, capfd):
    result = run(server := serve(), *command(1), "load={rate: 10, duration: 3}")
    assert {serial_of(each) for each in server.seen} == {1}
    assert set(result.records["status"]) == {"ok"}
    assert "login expired" in findings(result)["key_command_failed"]
    assert "canary-key" not in saved_and_said(result, capfd)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["no-such-program --flag"], "No shell reads it"),
        (["true"], "printed no key"),
        (["echo", '{"accessToken": "a"}'], "must print the key alone"),
    ],
)
def test_a_command_that_gives_no_key_is_refused(run, serve, words, told):
    with pytest.raises(InputError, match=told):
        run(serve(), f"target.api_key_command={json.dumps(words)}")


def test_only_refusals_of_a_key_that_is_never_taken_again_are_excused(run, serve, tmp_path):
    """The first key expires at the tenth request. Before that, one is refused for no reason."""
    (current := tmp_path / "current").write_text("canary-key-1-end")
    (following := tmp_path / "following").write_text("canary-key-2-end")

    async def guarding(exchange):
        index = 0 if "probe" in exchange.id else exchange.index
        if index == 10:  # and no sooner, however often the command is run
            following.replace(current)
        if index == 3 or (index >= 10 and serial_of(exchange) == 1):
            exchange.reply(401, {"error": "invalid key"})
        else:
            await exchange.stream(1, 0)

    command = f"target.api_key_command=[cat, {current}]"
    keys = command, "load={concurrency: 1, requests: 24, think_time: 0.05}"
    records = run(serve(guarding), *keys, "slo.e2e_ms=1e5").records.sort_values("request_index")
    refused = records[records["http_status"] == 401]
    assert (len(records), list(refused["request_index"][:2])) == (24, [3, 10])
    assert list(refused["stale_key"]) == [False] + [True] * (len(refused) - 1)
