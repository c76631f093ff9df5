import json

import jsonschema
import pytest
import yaml

from orchestrator.scenario.json_schema import schema_text
from tests.support.programs import ROOT

SCHEMA = json.loads(schema_text())


def test_the_published_file_is_the_codes():
    """To renew it: tokenstorm schema > docs/scenario.schema.json"""
    assert json.loads((ROOT / "docs/scenario.schema.json").read_text()) == SCHEMA


@pytest.mark.parametrize(
    "path", sorted(set(ROOT.glob("conf/*.yaml")) - {ROOT / "conf/runtime-env.yaml"})
)
def test_it_takes_our_own_scenarios(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)


@pytest.mark.parametrize(
    "text",
    ["load: {rat: 1}", "load: {rate: -1}", "target: {api: chatt}", "events: [{action: boom}]"],
)
def test_it_marks_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)
