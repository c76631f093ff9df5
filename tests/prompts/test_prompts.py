import os
import subprocess
import sys
from itertools import combinations

import pytest

from orchestrator.errors import InputError
from orchestrator.prompts.corpora import is_exact, random_corpus, single_token_words
from orchestrator.prompts.tokenizer import NONE, load_tokenizer, wrap
from orchestrator.scenario.schema import TokenizerKeys as Keys
from tests.support.folders import warned
from tests.support.plans import plan_of, prompts
from tests.support.programs import ENV, free_port
from tests.support.server import DONE, token, usage
from tests.support.virtual_server import Scripted


@pytest.fixture(scope="module")
def nemo(tekken):
    """Mistral's own count, apart from our interface to it."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenizer = Tekkenizer.from_file(tekken / "tekken.json")
    return lambda text: tokenizer.encode(text, bos=False, eos=False)


def shared(first, second):
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first)
    )


def test_the_long_prefix_sonnet_load_with_tekken(run_virtual, tekken, nemo):
    server = Scripted(lambda request: request.stream(2))
    settings = [
        f"tokenizer.name={tekken}",
        "tokenizer.mode=mistral",
        "dataset.kind=sonnet",
        "dataset.input_tokens=3864",
    ]
    settings += [
        "dataset.prefix_tokens=3764",
        "dataset.output_tokens=200",
        "load.rate=16",
        "load.requests=256",
    ]
    assert run_virtual(server, *settings).summary["requests"]["ok"] == 256
    tokens = [nemo(exchange.prompt) for exchange in server.load]
    assert {len(each) for each in tokens} == {3864}
    assert {shared(tokens[0], each) for each in tokens[1:]} == {3764}
    assert {exchange.body["max_tokens"] for exchange in server.load} == {200}


@pytest.mark.parametrize("kind", ["random", "sonnet"])
@pytest.mark.parametrize("length", ["4000", "{min: 1, max: 30}"])
def test_lengths_are_exact_with_a_transformers_tokenizer(kind, length, smol):
    from tokenizers import Tokenizer

    plan = plan_of(
        f"tokenizer.name={smol}",
        f"dataset.kind={kind}",
        f"dataset.input_tokens={length}",
        "load.requests=40",
    )
    encode = Tokenizer.from_file(str(smol / "tokenizer.json")).encode
    assert [len(encode(text).ids) for text in prompts(plan)] == [
        plan.session(n).steps[0].input_tokens for n in range(40)
    ]


def test_nothing_is_shared_within_a_run_or_between_runs():
    plan = plan_of("load.requests=200", "dataset.input_tokens=40")
    first, second = ([text.split() for text in prompts(plan, salt)] for salt in ("a", "b"))
    assert len({words[0] for words in first}) == 200
    assert (
        max(shared(a, b) for a, b in combinations(first + second, 2)) <= 2
    )  # of a few hundred words


def test_prefixes_are_used_evenly():
    texts = prompts(
        plan_of(
            "load.requests=40",
            "dataset.input_tokens=30",
            "dataset.prefix_tokens=20",
            "dataset.prefixes=4",
        )
    )
    starts = [" ".join(text.split()[:20]) for text in texts]
    assert sorted(starts.count(start) for start in set(starts)) == [10] * 4
    assert len(set(texts)) == 40


def test_a_block_id_is_the_same_text_in_every_process(tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text(
        '{"timestamp": 0, "input_length": 1100, "output_length": 1, "hash_ids": [7, 8, 9]}\n'
        '{"timestamp": 5, "input_length": 1030, "output_length": 1, "hash_ids": [7, 8, 10]}\n'
    )
    first, second = (text.split() for text in prompts(plan_of(f"dataset.path={trace}")))
    assert (len(first), len(second), shared(first, second)) == (1100, 1030, 1024)
    script = (
        f"from tests.support.plans import *; print(prompts(plan_of('dataset.path={trace}'))[0])"
    )
    elsewhere = subprocess.run(
        [sys.executable, "-c", script],
        env=ENV | {"PYTHONHASHSEED": "5"},
        capture_output=True,
        text=True,
    )
    assert elsewhere.stdout.split() == first


def test_a_tokenizer_that_takes_no_list_and_has_no_template():
    def encode(text):
        assert isinstance(text, str)
        return text.split()

    tokenizer = wrap("hf", "plain", encode, lambda ids: "word", 10)
    assert is_exact(random_corpus(single_token_words(tokenizer)), tokenizer)


def test_auto_fails_over_when_the_hub_is_out_of_reach(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    warnings = []
    assert load_tokenizer(Keys(name="nobody/nothing"), None, lambda: None, warnings) is NONE
    assert "hub cannot be reached" in warnings[0]
    with pytest.raises(InputError, match="cannot load the tokenizer nobody/nothing"):
        load_tokenizer(Keys(name="nobody/nothing", mode="hf"), None, lambda: None, [])
    with pytest.raises(InputError, match="no such folder"):
        load_tokenizer(Keys(name="./typo"), None, lambda: None, [])


def test_remote_code_runs_only_when_asked(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", null]}}'
    )
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        load_tokenizer(Keys(name=str(tmp_path)), None, lambda: None, [])
    assert not os.path.exists(tmp_path / "ran")


def test_a_server_that_counts_otherwise_or_has_it_cached_is_warned_of(serve, run):
    async def handler(exchange):
        exchange.reply(
            200,
            token("a", "length")
            + usage(900, 4, prompt_tokens_details={"cached_tokens": 890})
            + DONE,
        )

    summary = run(serve(handler), "load.requests=5", "dataset.input_tokens=1000").summary
    assert warned(summary, "counts 900 tokens")
    assert warned(summary, "890 tokens of the prompts cached")
