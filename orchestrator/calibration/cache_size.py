"""Measures the prefix cache, by asking again for the prompts of earlier probes.

A cache drops what was used longest ago. So we go back through the prompts, newest first, until one
has gone. All the tokens since that one are about as many as the cache holds.
"""

import math

from orchestrator.calibration.sender import Prompt
from orchestrator.calibration.session import Session
from orchestrator.store.twin import Size
from orchestrator.twin.traffic import Traffic

_STRIDE = 1.15
_LEAST_TOKENS = 64  # of its own, for a hit to show beside the template's


def measured(session: Session) -> Size:
    sender = session.sender
    earlier = sorted(
        zip(sender.records, sender.prompts, strict=True), key=lambda pair: -pair[0].end_ns
    )
    tokens = session.prompt_for(session.left_s / 8, min(session.longest, 2048))
    prompt = sender.new_prompt(session.planned(tokens))
    _is_cached(session, prompt, tokens)
    if not _is_cached(session, prompt, tokens):
        return Size(0, reached=True)
    tells = bool(sender.records[-1].cached_tokens)
    kept = since = tokens
    for record, asked in earlier:
        own = (record.input_tokens or 0) - session.template
        since += own + (record.output_tokens or 0)
        shows = tells or session.read_s(own) > 0.5 * session.first_token_s(0)
        if record.status != "ok" or own < _LEAST_TOKENS or not shows or since < _STRIDE * kept:
            continue
        if session.left_s < session.first_token_s(own):
            break
        if not _is_cached(session, asked, own + session.template):
            # It held at least half of the last that hit, and less than half of this one.
            return Size(round(math.sqrt(kept * (since - own / 2))), reached=True)
        kept = since
    return Size(kept)


def _is_cached(session: Session, prompt: Prompt, tokens: int) -> bool:
    trial = session.send("Is it cached?", "alone", Traffic.of(0, [tokens], 1), prompts=[prompt])
    if told := session.sender.records[-1].cached_tokens:
        return told - session.template > (tokens - session.template) / 2
    return bool(trial.times.first_s[0] < session.first_token_s(tokens) - session.read_s(tokens) / 2)
