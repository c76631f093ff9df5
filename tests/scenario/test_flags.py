"""`serve.flags`, from what a user types to what the engine gets."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.scenario.arguments import argument
from orchestrator.scenario.flags import flags_in, of_pool
from orchestrator.scenario.read import build, read_settings
from orchestrator.scenario.secrets import masked, secrets_of
from orchestrator.study.sweep import points_of

COMMAND = "serve.command=[x, '{port}']"


def settings(engine, *overrides):
    return read_settings(None, [f"serve={{engine: {engine}, model: m}}", COMMAND, *overrides])


def words(engine, *overrides, role=None):
    return of_pool(build(settings(engine, *overrides)).serve, role).args


@pytest.mark.parametrize(
    ("engine", "flags", "wanted"),
    [
        ("vllm", "max_num_seqs: 64, dtype: half", "--max-num-seqs 64 --dtype half"),
        ("vllm", "enforce-eager: true, seed: null, model: 1.5", "--enforce-eager --model 1.5"),
        ("vllm", "enable-prefix-caching: false", "--no-enable-prefix-caching"),
        ("vllm", "disable-log-stats: false, -tp: 2", "-tp 2"),
        ("vllm", "a-config: {num_steps: 3, b: true}", '--a-config {"num_steps":3,"b":true}'),
        ("vllm", "a_config.num_steps: 3, names: [a, 2]", "--a-config.num_steps 3 --names a 2"),
        ("sglang", "enable-mixed-chunk: false, x: 0", "-x 0"),
        ("llamacpp", "flash-attn: on, mmap: false, mlock: no", "--flash-attn on --no-mmap"),
        ("sglang", "dllm-fdfo: false", "--no-dllm-fdfo"),
        ("llamacpp", "np: 4, ngl: 0, rpc: h", "-np 4 -ngl 0 --rpc h"),
        ("command", "max_batch: 4, quick: false", "--max_batch 4"),
    ],
)
def test_each_kind_of_value(engine, flags, wanted):
    assert " ".join(words(engine, f"serve.flags={{{flags}}}")) == wanted


def test_a_pool_overrides_what_both_have():
    keys = (
        "serve.flags={aaaa: 1, bbbb: 1, cccc: 1}",
        "serve.prefill={args: [--aaaa, 2], flags: {bbbb: 2}}",
    )
    got = [
        flags_in(words("vllm", *keys, "serve.decode.gpus=1", role=r)) for r in ("prefill", "decode")
    ]
    assert got == [
        {"--aaaa": "2", "--bbbb": "2", "--cccc": "1"},
        {"--aaaa": "1", "--bbbb": "1", "--cccc": "1"},
    ]


def test_a_sweep_varies_a_flag_however_the_scenario_spells_it():
    grid = "sweep.grid.serve.flags.flash-attn=[on, off, null]"
    points = points_of(settings("llamacpp", "serve.flags.flash_attn=auto", grid))
    assert [of_pool(own.serve, None).args for _, own in points] == [
        ["--flash-attn", "on"],
        ["--flash-attn", "off"],
        [],
    ]


@pytest.mark.parametrize(
    ("override", "wanted"),
    [
        ("sweep.grid.serve.flags.spec=[{method: ngram}]", {"method": "ngram"}),
        ("sweep.variants.a={serve.flags.spec: {}}", {}),
        ("sweep.grid.serve.flags.spec.tokens=[3]", {"method": "eagle", "tokens": 3}),
        (
            "sweep.grid.serve.flags.spec.deep.er=[3]",
            {"method": "eagle", "tokens": 5, "deep": {"er": 3}},
        ),
    ],
)
def test_a_flags_mapping_is_replaced_whole_unless_one_field_is_named(override, wanted):
    ((_, own),) = points_of(
        settings("vllm", "serve.flags.spec={method: eagle, tokens: 5}", override)
    )
    flag, value = of_pool(own.serve, None).args
    assert (flag, json.loads(value)) == ("--spec", wanted)


def test_a_secret_flag_is_masked_and_a_number_is_not():
    built = build(settings("vllm", "serve.flags={api-key: hunter2x, odds: hunter3x, kv-tokens: 9}"))
    assert masked(built).serve.flags == {"api-key": "***", "odds": "***", "kv-tokens": 9}
    assert {"hunter2x", "hunter3x"} <= set(secrets_of(built))
    with pytest.raises(InputError, match="a mapping of flags"):
        build(settings("vllm", "serve.flags={'a b': 1}"))


@given(
    st.integers(0, 10**9)
    | st.from_regex(r"x[a-z0-9_/-]{0,9}", fullmatch=True)
    | st.dictionaries(st.sampled_from("ab"), st.integers(0, 9), min_size=1)
)
def test_a_value_that_we_print_as_an_argument_reaches_the_engine_as_it_was(value):
    flag, word = words("vllm", argument("serve.flags.some-flag", value))
    assert (flag, word if isinstance(value, str) else json.loads(word)) == ("--some-flag", value)
