"""Measures the prefix cache, by asking again for the prompts of earlier probes.

A cache drops what was used longest ago. So we go back through the prompts, newest first, until one
has gone. All the tokens since that one are about as many as the cache holds.
"""

import math

from msgspec.structs import replace

from orchestrator.calibration.sender import Prompt
from orchestrator.calibration.session import Session
from orchestrator.store.twin import Size
from orchestrator.twin.traffic import Traffic

_STRIDE = 1.15
USUAL_BLOCK, _LARGEST_BLOCK = 16, 256
_WIDEST = 2.5  # of a range for the size, beyond which only its lower end is given


def measured(session: Session) -> tuple[Size, int]:
    """With the tokens in a block, of which only whole ones hit."""
    sender = session.sender
    earlier = sorted(
        zip(sender.records, sender.prompts, strict=True), key=lambda pair: -pair[0].end_ns
    )
    tokens = session.prompt_for(session.left_s / 8, min(session.longest, 2048))
    tokens = min(max(tokens, session.template + 150), session.longest)
    (passage,) = sender.new_prompt(session.planned(tokens))
    _is_cached(session, [passage], tokens)
    if not _is_cached(session, [passage], tokens):
        return Size(0, reached=True), USUAL_BLOCK
    block = _LARGEST_BLOCK
    if tells := sender.records[-1].cached_tokens:
        for less in (17, 37, 71):  # a shorter passage is the start of a longer one
            block = math.gcd(block, sender.records[-1].cached_tokens or 0)
            _is_cached(session, [replace(passage, tokens=max(1, passage.tokens - less))], tokens)
    block = (
        max(USUAL_BLOCK, math.gcd(block, sender.records[-1].cached_tokens or 0))
        if tells
        else USUAL_BLOCK
    )

    kept = since = tokens
    for record, asked in earlier:
        own = (record.input_tokens or 0) - session.template
        since += (own + (record.output_tokens or 0)) // block * block * (record.status == "ok")
        shows = (
            own > block + 16
            if tells
            else own > 128 and session.read_s(own) > session.first_token_s(0) / 2
        )
        if record.status != "ok" or not shows or since < _STRIDE * kept:
            continue
        if session.left_s < session.first_token_s(own):
            break
        if not _is_cached(session, asked, own + session.template):
            # It held at least half of the last that hit, and less than half of this one.
            most = since - own / 2
            return Size(round(math.sqrt(kept * most)), True) if most < _WIDEST * kept else Size(
                kept
            ), block
        kept = max(kept, since - own // 2)
    return Size(kept), block


def _is_cached(session: Session, prompt: Prompt, tokens: int) -> bool:
    trial = session.send("Is it cached?", "alone", Traffic.of(0, [tokens], 1), prompts=[prompt])
    if told := session.sender.records[-1].cached_tokens:
        return told - session.template > (tokens - session.template) / 3
    return bool(trial.times.first_s[0] < session.first_token_s(tokens) - session.read_s(tokens) / 2)
