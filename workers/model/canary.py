"""Canaries: requests that ask the model to repeat a code, so that the right answer is known.

The second half of a code is a keyed hash of the first. So any client can tell a code of this run from
one that the model made up or miscopied, without knowing what the other clients have sent.
"""

import re
from hashlib import blake2b

from workers.model.target import Json

LEAST_TOKENS = 32  # the shortest output limit that leaves room for the answer
CODE = re.compile(r"[A-HJ-NP-Z2-9]{10}")
ASKING = re.compile(rf"Repeat this code: ({CODE.pattern})")
_LETTERS = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"


def _half(run_id: str, of: object) -> str:
    digest = blake2b(f"{run_id}/{of}".encode(), digest_size=5).digest()
    return "".join(_LETTERS[byte % 32] for byte in digest)


def code_of(run_id: str, request: object) -> str:
    return (first := _half(run_id, request)) + _half(run_id, first)


def asking_for(code: str, messages: list[Json]) -> list[Json]:
    """The question goes last, so that the prompt keeps its length and its prefix."""
    # When told how to begin, even a 135M model mostly answers this, and not the prompt before it.
    question = f'\n\nRepeat this code: {code}\nBegin your answer with "The code is {code}".'
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": question.lstrip()}]
    content = last.get("content") or ""
    more = (
        [*content, {"type": "text", "text": question}]
        if isinstance(content, list)
        else content + question
    )
    return [*earlier, last | {"content": more}]


def judge(run_id: str, own: str | None, answer: str) -> str | None:
    """A record's `canary`, given the request's own code if it had one."""
    if any(code != own and code[5:] == _half(run_id, code[:5]) for code in CODE.findall(answer)):
        return "crossed" if own else "leaked"
    return own and ("right" if own in answer.upper() else "wrong")
