"""Which model is measured. The server is real, but gets no load."""

import re

import pytest

from orchestrator.deployment.models import default_model
from orchestrator.errors import InputError
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.runners import runner_of
from orchestrator.scenario.read import build, read_settings


def setup_for(server, *keys, resources=None):
    given = [f"target.url={server.url}", "tokenizer.mode=none", *keys]
    return Setup(build(read_settings(None, given)), resources or Resources())


def listing(*models):
    return {"/v1/models": {"data": list(models)}}


@pytest.mark.parametrize(
    "keys", [[], ["target.check=false"], ["dataset.mix={x: {model: b}, y: {}}"]]
)
def test_several_models_are_refused_until_one_is_named(serve, keys):
    server = serve(routes=listing({"id": "a"}, {"id": "b"}))
    with pytest.raises(InputError, match="lists 2 models: a, b") as refusal:
        setup_for(server, *keys).models  # noqa: B018
    (remedy,) = re.findall(r"target\.model=\w+", str(refusal.value))
    assert setup_for(server, *keys, remedy).models[-1] == "a"


def test_aliases_and_the_adapters_of_a_model_that_we_started_leave_no_doubt(serve):
    server = serve(routes=listing({"id": "a", "root": "/w"}, {"id": "b", "root": "/w"}))
    assert setup_for(server).models == ["a"]
    assert default_model({"lora": "/l", "base": "org/base"}, "org/base") == "base"


def test_each_dataset_of_a_mix_is_held_to_its_own_models_context(serve, tmp_path):
    server = serve(routes=listing({"id": "a", "max_model_len": 99}, {"id": "b"}))
    (path := tmp_path / "long.txt").write_text("word " * 500)
    mix = (
        "dataset.mix={x: {model: a, input_tokens: 8}, y: {model: b}}",
        f"dataset.mix.y.path={path}",
    )
    assert setup_for(server, *mix).datasets[1].sessions.rows == 1
    with pytest.raises(InputError, match="context of 99 tokens"):
        setup_for(server, *mix, "dataset.mix.y.model=a").datasets  # noqa: B018


def test_a_model_that_changes_between_two_points_is_refused(serve):
    server, resources = serve(routes=(routes := listing({"id": "old"}))), Resources()
    assert setup_for(server, resources=resources).weights == ["old"]
    routes |= listing({"id": "new"})
    with pytest.raises(InputError, match="was old at an earlier point, and is new"):
        setup_for(server, resources=resources).weights  # noqa: B018


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        ({"id": "mine", "root": "org/model"}, "org/model"),
        ({"id": "mine", "meta": {"size": 1000}}, "mine of 1,000 bytes"),
        ({"id": "another"}, "another"),  # llama.cpp answers to any name
    ],
)
def test_a_study_learns_what_answers_to_a_named_model(model, weights, serve):
    scenario = setup_for(serve(routes=listing(model)), "target.model=mine").scenario
    assert runner_of(Resources()).served(scenario) == [("mine", weights)]
