"""A lower bound on the tokens in a plan's first long prompts, to hold the server's counts against.

It needs no tokenizer, so a wrong one cannot mislead it. A word is at least one token. So is a run
of punctuation, unless it merges with a word, and a few characters of a script that has no spaces.
"""

import re

from orchestrator.plan.plan import Plan
from workers.dialects.query import text_of
from workers.model.session import GENERATED, Step

_MOST_STEPS, _MOST_TOKENS = 200, 1_000_000  # which bound the time that it takes
_LONG_TOKENS = 128
_PIECE = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{1,2}|\w+|[^\w\s]+")
_TOKENS_A_PIECE = 0.6


def least_prompt_tokens(plan: Plan) -> dict[int, int]:
    """By request index. A history counts without its answers."""
    found, total = dict[int, int](), 0
    for number in range(_MOST_STEPS):
        session, tokens = plan.session(number), list[int]()
        for index, step in enumerate(session.steps, session.first_index):
            if index >= _MOST_STEPS or total > _MOST_TOKENS:
                return found
            total += (own := _least(step))
            tokens.append(own + (0 if step.continues is None else tokens[step.continues]))
            dataset = plan.datasets[session.dataset_of(step)]
            if tokens[-1] >= _LONG_TOKENS and dataset.plain_text:
                found[index] = tokens[-1]
    return found


def _least(step: Step) -> int:
    generated = sum(part.tokens for part in step.parts if isinstance(part, GENERATED))
    text = " ".join(text_of(message.get("content")) for message in step.messages())
    return generated + max(len(text.split()), int(_TOKENS_A_PIECE * len(_PIECE.findall(text))))
