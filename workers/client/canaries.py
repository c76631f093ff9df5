"""Makes a request a canary, and judges its answer."""

import math

from workers.client.request import Request
from workers.dialects.query import Query
from workers.model import canary


def canary_query(query: Query, code: str, cap: int | None) -> Query:
    """Neither a length nor a row's `cap` may cut the code off."""
    too_short = (query.output_tokens or cap or math.inf) < canary.LEAST_TOKENS
    tokens = canary.LEAST_TOKENS if too_short else query.output_tokens
    return Query(query.model, canary.asking_for(code, query.messages), tokens)


def judge_answer(run_id: str, code: str | None, request: Request) -> str | None:
    choices = request.decoder.reply.choices.values()
    said = " ".join((choice.other + b" " + choice.answer).decode() for choice in choices)
    found = canary.judge(run_id, code, said)
    return "unanswered" if request.status != "ok" and found in ("right", "wrong") else found
