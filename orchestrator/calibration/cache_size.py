"""Measures the prefix cache, by asking again for the prompts of earlier probes.

A cache drops what was used longest ago. So we go back through the prompts, newest first, until one
has gone. All the tokens since that one are about as many as the cache holds.
"""

import math

from msgspec.structs import replace

from orchestrator.calibration.prober import Prober
from orchestrator.calibration.sender import Prompt
from orchestrator.store.twin import Bound
from orchestrator.twin.traffic import Traffic

_STRIDE = 1.15
USUAL_BLOCK, _LARGEST_BLOCK = 16, 256
_WIDEST = 2.5  # of a range for the size, beyond which only its lower end is given


def measured(prober: Prober) -> tuple[Bound, int]:
    """With the tokens in a block, of which only whole ones hit."""
    sender = prober.sender
    earlier = sorted(
        zip(sender.records, sender.prompts, strict=True), key=lambda pair: -pair[0].end_ns
    )
    tokens = prober.prompt_for(prober.left_s / 8, min(prober.longest, 2048))
    tokens = min(max(tokens, prober.template + 150), prober.longest)
    (passage,) = sender.new_prompt(prober.planned(tokens))
    _is_cached(prober, [passage], tokens)
    if not _is_cached(prober, [passage], tokens):
        return Bound(0, reached=True), USUAL_BLOCK
    block = _LARGEST_BLOCK
    if tells := sender.records[-1].cached_tokens:
        for less in (17, 37, 71):  # a shorter passage is the start of a longer one
            block = math.gcd(block, sender.records[-1].cached_tokens or 0)
            _is_cached(prober, [replace(passage, tokens=max(1, passage.tokens - less))], tokens)
    block = (
        max(USUAL_BLOCK, math.gcd(block, sender.records[-1].cached_tokens or 0))
        if tells
        else USUAL_BLOCK
    )

    kept = since = tokens
    for record, asked in earlier:
        own = (record.input_tokens or 0) - prober.template
        since += (own + (record.output_tokens or 0)) // block * block * (record.status == "ok")
        shows = (
            own > block + 16
            if tells
            else own > 128 and prober.read_s(own) > prober.first_token_s(0) / 2
        )
        if record.status != "ok" or not shows or since < _STRIDE * kept:
            continue
        if prober.left_s < prober.first_token_s(own):
            break
        if not _is_cached(prober, asked, own + prober.template):
            # It held at least half of the last that hit, and less than half of this one.
            most = since - own / 2
            if most < _WIDEST * kept:
                return Bound(round(math.sqrt(kept * most)), True), block
            break
        kept = max(kept, since - own // 2)
    return Bound(kept), block


def _is_cached(prober: Prober, prompt: Prompt, tokens: int) -> bool:
    experiment = prober.send("Is it cached?", "alone", Traffic.of(0, [tokens], 1), prompts=[prompt])
    if told := prober.sender.records[-1].cached_tokens:
        return told - prober.template > (tokens - prober.template) / 3
    return bool(
        experiment.times.first_s[0] < prober.first_token_s(tokens) - prober.read_s(tokens) / 2
    )
