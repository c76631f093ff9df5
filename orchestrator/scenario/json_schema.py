"""The scenario's JSON Schema, made from its keys and their parsers. It leaves out the rules between keys."""

import json
from dataclasses import MISSING, fields
from typing import Any

from orchestrator.scenario import values as v
from orchestrator.scenario.schema import Router, Scenario
from workers.model.target import Json

_SCALAR = ["string", "number", "boolean"]
_COUNT = {"type": "number", "minimum": 0}
_LENGTH: Json = {"type": ["integer", "object"], "minimum": 1, "additionalProperties": False}
_LENGTH["properties"] = dict.fromkeys(("min", "max", "mean", "std"), _COUNT)
_LENGTH["properties"] |= {"distribution": {"enum": ["uniform", "normal", "lognormal"]}}
_TEXTS = {"type": [*_SCALAR, "array"], "items": {"type": _SCALAR}}
_TEXT_MAPPING = {"type": "object", "additionalProperties": {"type": [*_SCALAR, "null"]}}
_OF_PARSERS: dict[Any, Json] = {
    v.boolean: {"type": "boolean"},
    **{parser: {"type": "array", "items": {"type": _SCALAR}} for parser in (v.arguments, v.names)},
    **{parser: {"type": "object"} for parser in (v.mapping, v.flags)},
    v.image_sizes: {"type": "object", "additionalProperties": _COUNT},
    v.ramp: {"type": _SCALAR},
    v.demand: {"type": ["number", "string", "array"], "exclusiveMinimum": 0, "items": _COUNT},
    **{parser: {"type": _SCALAR} for parser in (v.text, v.encoding, v.listening_address)},
    **dict.fromkeys((v.texts, v.text_or_texts, v.header_names), _TEXTS),
    **dict.fromkeys((v.text_mapping, v.headers), _TEXT_MAPPING),
    **dict.fromkeys((v.length, v.prompt_length), _LENGTH),
}


def schema_text() -> str:
    unset = {"type": ["null", "string"], "pattern": r"\$\{"}  # null, or a ${...} reference
    about = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "tokenstorm scenario"}
    return json.dumps(about | _section(Scenario) | {"definitions": {"unset": unset}}, indent=1)


def _section(shape: type) -> Json:
    properties = {}
    for found in fields(shape):
        about = found.metadata
        if "section" not in about:
            parser = getattr(about["parser"], "func", about["parser"])
            own = _OF_PARSERS.get(parser) or v.SCHEMAS[parser]
        elif about.get("container") is list:
            own = {"type": "array", "items": _section(about["section"])}
        elif about.get("container") is dict:
            own = {
                "type": "object",
                "additionalProperties": _section(about["section"]) | {"type": ["object", "null"]},
            }
        else:
            own = _section(about["section"]) | (
                {"type": ["object", "string", "boolean"]} if about["section"] is Router else {}
            )
        default = {} if found.default in (MISSING, None) else {"default": found.default}
        properties[found.name] = {"anyOf": [own, {"$ref": "#/definitions/unset"}], **default}
    dotted: Json = {rf"^({'|'.join(properties)})\.": {}}
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": dotted,
        "additionalProperties": False,
    }
