"""Parsers for single scenario values. Each raises `ValueError` saying what it wanted."""

import math
import re
import sys
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

Parser = Callable[[Any], Any]
MOST_COUNT = 2**31 - 1
MOST_PROMPT_TOKENS = 20_000_000
MOST_RATE = 1_000_000
_MOST_SECONDS = 100_000_000
_TIME = re.compile(r"(\d+\.?\d*|\.\d+) *(ms|s|sec|m|min|h)")
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FLAG_NAME = re.compile(r"-{0,2}\w[\w.-]*", re.ASCII)

SCHEMAS: dict[Parser, dict[str, Any]] = {}  # the JSON Schema of each parser that is made here


class PastLimit(ValueError):
    """A value of the right kind that is too large."""


def number(
    least: float = 0,
    most: float = math.inf,
    *,
    above: bool = False,
    whole: bool = False,
    limit: float = math.inf,
) -> Parser:
    """A parser of numbers. `most` is a natural bound, like 1 for a share; `limit` is our own."""
    wanted = "a whole number" if whole else "a number"
    wanted += f" above {least:g}" if above else f" of at least {least:g}"
    wanted += f" and at most {most:,.10g}" if most < math.inf else ""

    def parse(value: Any) -> float:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except OverflowError:
            parsed = sys.float_info.max
        except (TypeError, ValueError):
            parsed = math.nan
        inside = least <= parsed <= most and math.isfinite(parsed)
        if not inside or (above and parsed == least) or (whole and not parsed.is_integer()):
            raise ValueError(wanted)
        if parsed > limit:
            raise PastLimit(f"within the limit of {limit:,.0f}")
        return int(value if isinstance(value, int) else parsed) if whole else parsed

    SCHEMAS[parse] = {
        "type": "integer" if whole else "number",
        "exclusiveMinimum" if above else "minimum": least,
    }
    SCHEMAS[parse] |= {"maximum": min(most, limit)} if min(most, limit) < math.inf else {}
    return parse


def count_up_to(limit: int, least: int = 1) -> Parser:
    return number(least, whole=True, limit=limit)


positive = number(above=True)
count = count_up_to(MOST_COUNT)
count_or_zero = count_up_to(MOST_COUNT, 0)
fraction = number(0, 1)
rate = number(above=True, limit=MOST_RATE)
pixels = count_up_to(8192, 32)


def time(*, zero: bool = True) -> Parser:
    def parse(value: Any) -> float:
        if isinstance(value, str) and not _TIME.sub("", text := value.lower()).strip() and text:
            value = sum(float(amount) * _SECONDS[unit] for amount, unit in _TIME.findall(text))
        try:
            return float(number(above=not zero, limit=_MOST_SECONDS)(value))
        except PastLimit as wanted:
            raise PastLimit(f"{wanted} seconds") from None
        except ValueError:
            bound = "" if zero else " above 0"
            raise ValueError(f"a time{bound}: seconds, or like 500ms, 90s, 5m or 1h") from None

    SCHEMAS[parse] = {
        "type": ["number", "string"],
        "minimum": 0,
        "pattern": f"^({_TIME.pattern} *)+$",
    }
    return parse


def boolean(value: Any) -> bool:
    if (word := str(value).lower()) not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[word]


def text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("text")
    return str(value)


def demand(value: Any) -> float | list[float] | str:
    """Requests a second, those through a day, or a file of them."""
    try:
        if isinstance(value, list):
            if not any(rates := list(map(number(), value))):
                raise ValueError
            return rates
        is_path = isinstance(value, str) and re.search(r"/.*\w\w|\.[a-zA-Z]+$", value)
        return str(value) if is_path else float(positive(value))
    except ValueError:
        raise ValueError("requests/s above 0, a list of them through a day, or a file") from None


def encoding(value: Any) -> str:
    try:
        "".encode(str(value))
    except (LookupError, ValueError):
        raise ValueError("a text encoding, like utf-8 or cp1250") from None
    return str(value)


def texts(value: Any) -> list[str]:
    return [text(item) for item in (value if isinstance(value, list) else [value])]


def text_or_texts(value: Any) -> str | list[str]:
    return texts(value) if isinstance(value, list) else text(value)


def arguments(value: Any) -> list[str]:
    if not isinstance(value, list):
        raise ValueError("a list with one argument an item, like [--max-model-len, 4096]")
    return texts(value)


def names(value: Any) -> list[str]:
    if not isinstance(value, list):
        raise ValueError("a list of names, like [embed, answer]")
    return texts(value)


def one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) in choices:
            return word
        near = get_close_matches(word, choices, 1)
        raise ValueError(f"one of {', '.join(choices)}" + (f" (perhaps {near[0]})" if near else ""))

    SCHEMAS[parse] = {"enum": list(choices)}
    return parse


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a mapping, like {name: value}")
    return {str(key): item for key, item in value.items()}


def flags(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(_FLAG_NAME.fullmatch(str(name)) for name in value):
        raise ValueError("a mapping of flags to their values, like {max-num-seqs: 64}")
    return mapping(value)


def text_mapping(value: Any) -> dict[str, str]:
    return {key: text(item) for key, item in mapping(value).items() if item is not None}


def headers(value: Any) -> dict[str, str]:
    parsed = text_mapping(value)
    for name, content in parsed.items():
        if not _HEADER_NAME.fullmatch(name) or not content.replace("\t", " ").isprintable():
            raise ValueError("HTTP headers: plain names, and values of one line")
        if name.lower() in ("content-length", "transfer-encoding", "x-request-id"):
            raise ValueError(f"without {name}, which is set for each request")
    return parsed


def listening_address(value: Any) -> str:
    host, _, port = str(value).strip().rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536 or not re.fullmatch(r"[\w.:\[\]-]*", host):
        raise ValueError("a port like 9100, or a host and port like 0.0.0.0:9100")
    return f"{host or '127.0.0.1'}:{port}"


def header_names(value: Any) -> list[str]:
    names = [] if value is False or str(value).lower() in ("none", "false") else texts(value)
    return list(headers(dict.fromkeys(names, "")))


def image_sizes(value: Any) -> dict[str, float]:
    try:
        weights = {size.lower(): positive(weight) for size, weight in mapping(value).items()}
        if all(len(list(map(pixels, size.split("x")))) == 2 for size in weights):
            return weights
    except ValueError:
        pass
    raise ValueError("sizes of 32 to 8,192 pixels a side, with weights: {640x480: 3, 1920x1080: 1}")


def length(value: Any, limit: int = MOST_COUNT) -> int | dict[str, Any]:
    """A token count, or the distribution that it is drawn from."""
    count = count_up_to(limit)
    wanted = "a token count of at least 1, {min, max}, or {mean, std} with an optional "
    wanted += "min, max and distribution (normal or lognormal)"
    parsers = {"min": count, "max": count}
    parsers |= {"mean": number(above=True, limit=limit), "std": number(limit=limit)}
    parsers["distribution"] = one_of("uniform", "normal", "lognormal")
    try:
        if not isinstance(value, dict):
            return int(count(value))
        parsed = {key: parsers[key](item) for key, item in value.items()}
    except PastLimit as past:
        raise PastLimit(f"{past} tokens") from None
    except (KeyError, ValueError):
        raise ValueError(wanted) from None
    uniform = parsed.get("distribution", "normal" if "mean" in parsed else "uniform") == "uniform"
    needed = {"min", "max"} if uniform else {"mean", "std"}
    if not needed <= parsed.keys() or (uniform and parsed.keys() & {"mean", "std"}):
        raise ValueError(wanted)
    if parsed.get("min", 1) > parsed.get("max", math.inf):
        raise ValueError("a range whose min is no more than its max")
    return parsed


def prompt_length(value: Any) -> int | dict[str, Any]:
    return length(value, MOST_PROMPT_TOKENS)


def ramp(value: Any) -> bool | float:
    return value if isinstance(value, bool) else float(time()(value))
