"""Builds the corpus from which clients compose prompts of an exact length."""

import re
from array import array
from functools import lru_cache
from importlib.resources import files
from itertools import islice

import numpy as np

from orchestrator.errors import InputError
from orchestrator.prompts.tokenizer import Tokenizer
from workers.model.corpus import Corpus, Passage

_MOST_WORDS = 4096
_FEWEST_WORDS = 16
_RANDOM_UNITS = 1 << 17
_MOST_DISTINCT_UNITS = 20_000  # a longer text is cut here, since each one is counted
_WORD = re.compile(r"[A-Za-z][a-z]{2,11}")
_LONE_SPACE = re.compile(r"(?<=\S) (?=\S)")


def _packaged(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def single_token_words(tokenizer: Tokenizer) -> list[str]:
    """Words that are one token with or without a leading space, which chat templates may trim."""
    common = _packaged("words.txt").split()
    if not tokenizer.exact:
        return common
    words: dict[str, None] = {}
    suggested = filter(_WORD.fullmatch, tokenizer.vocabulary())
    batch = common
    while batch and len(words) < _MOST_WORDS:
        counts = tokenizer.count_each([f"{word} {word}" for word in batch])
        words |= {word: None for word, count in zip(batch, counts, strict=True) if count == 2}
        batch = list(islice(suggested, 1024))
    if len(words) < _FEWEST_WORDS:
        raise InputError(
            f"{tokenizer} has too few words of one token to generate prompts of an exact length. "
            "Use a dataset.path, or tokenizer.mode=none for approximate lengths."
        )
    return list(words)


def random_corpus(words: list[str]) -> Corpus:
    return _random_corpus(tuple(words))


@lru_cache(maxsize=2)
def _random_corpus(words: tuple[str, ...]) -> Corpus:
    drawn = np.random.default_rng(0).integers(len(words), size=_RANDOM_UNITS)
    return _corpus(list(words), [words[i] for i in drawn.tolist()], [1] * _RANDOM_UNITS)


def text_corpus(words: list[str], tokenizer: Tokenizer, text: str | None) -> Corpus:
    lines = (text or _packaged("prose.txt")).splitlines()
    units = _LONE_SPACE.split("\n".join(" ".join(line.split()) for line in lines if line.strip()))
    distinct: dict[str, int] = {}
    for position, unit in enumerate(units):
        distinct[unit] = 0
        if len(distinct) > _MOST_DISTINCT_UNITS:
            del units[position + 1 :]
            break
    if tokenizer.exact:
        counts = [n - 1 for n in tokenizer.count_each([f"{words[0]} {unit}" for unit in distinct])]
    else:
        counts = [len(re.findall(r"\w{1,8}|\S|\n", unit)) for unit in distinct]
    distinct = dict(zip(distinct, counts, strict=True))
    return _corpus(words, units, [max(1, distinct[unit]) for unit in units])


def is_exact(corpus: Corpus, tokenizer: Tokenizer) -> bool:
    """Whether composed text really has the length asked for, by trying it."""
    samples = [corpus.compose([Passage(0, n, 100), Passage(1, n, 200)]) for n in range(4)]
    return tokenizer.exact and tokenizer.count_each(samples) == [300] * 4


def _corpus(words: list[str], units: list[str], tokens: list[int]) -> Corpus:
    chars = np.cumsum([0, *(len(unit) + 1 for unit in units)])
    counts = np.cumsum([0, *tokens])
    return Corpus("", words, " " + " ".join(units), array("i", chars), array("i", counts))
