"""Learns how the server counts text, so that a twin can take any prompt with no tokenizer."""

from contextlib import suppress
from importlib.resources import files

import numpy as np
from scipy.optimize import nnls

from orchestrator.calibration.prober import ExperimentFailedError, Prober
from orchestrator.prompts.corpora import random_corpus, single_token_words
from orchestrator.prompts.tokenizer import NONE
from orchestrator.twin.traffic import Traffic
from workers.engine.counting import Counting, amounts_in
from workers.model.corpus import Passage

_CHARS = 500
_FIGURES = '{"id": %d, "total": [%d.5, -%d], "note": "größe=%d"}, '


def counting_of(prober: Prober) -> Counting:
    """A generated prompt comes out as long as in a real run, and other text about so."""
    corpus, longest = random_corpus(single_token_words(NONE)), prober.longest
    samples = [
        (corpus.compose([Passage(0, 0, prober.planned(tokens))]), tokens, 30.0)
        for tokens in (prober.template + 32, max(longest, prober.template + 2000))
    ]
    prose = " ".join(files("orchestrator.prompts").joinpath("prose.txt").read_text("utf-8").split())
    figures = "".join(_FIGURES % (37 * n, 101 * n, n, 13 * n) for n in range(20))
    chars = min(_CHARS, prober.context - prober.template - 8)
    with suppress(ExperimentFailedError):
        for text in (prose[:chars], figures[: chars // 2]):
            experiment = prober.send(
                "Text", "alone", Traffic.of(0, [len(text) // 4], 1), prompts=[text]
            )
            samples.append((text, int(experiment.traffic.prompt[0]), 1.0))
    weights = np.array([weight / tokens for _, tokens, weight in samples])
    amounts = np.array([amounts_in(text) for text, _, _ in samples]) * weights[:, None]
    found = nnls(amounts, weights * [tokens for _, tokens, _ in samples])[0]
    return Counting(*(round(float(each), 5) for each in found))
