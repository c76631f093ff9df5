"""Loads the scenario's dataset, or each one of its mix, ready for planning."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from orchestrator.console import counted
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Scenario, Source, Tenant
from orchestrator.scenario.secrets import mask_url
from orchestrator.workload.corpora import is_exact, random_corpus, single_token_words, text_corpus
from orchestrator.workload.generated import Generated
from orchestrator.workload.recorded import Recorded
from orchestrator.workload.rows import read_text
from orchestrator.workload.tokenizer import Tokenizer
from workers.corpus import Corpus
from workers.dialects import DIALECTS

_MOST_TEXT_CHARS = 2_000_000


@dataclass
class Dataset:
    name: str | None  # within a mix
    source: Source
    conversations: Generated | Recorded
    weight: float = 1
    model: str | None = None
    corpus: Corpus | None = None
    exact: bool = False  # its prompts are generated, and have just the length planned
    notes: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        if self.source.kind or self.source.generated:
            return self.source.kind or "random"
        return "file" if self.conversations.timestamps_s is None else "trace"

    @property
    def shared_tokens(self) -> int | None:
        """How much of a first prompt others also have, where the plan decides that."""
        return self.source.prefix_tokens if self.source.generated else None

    def reuse_note(self, conversations: int) -> str | None:
        rows = self.conversations.rows
        if rows is None or conversations <= rows:
            return None
        title = f"The dataset {self.name}" if self.name else "The dataset"
        times = f"{conversations / rows:.1f} times over"
        note = f"{title} has {counted(rows, 'row')}, so it is reused ({times})."
        if self.source.cache_bust or self.corpus:
            return note
        return (
            f"{note} Repeats may hit the server's prefix cache; "
            "dataset.cache_bust=true prevents that."
        )


def load_datasets(scenario: Scenario, tokenizer: Callable[[], Tokenizer]) -> list[Dataset]:
    """The tokenizer is loaded only if a dataset calls for it."""
    words = cache(lambda: single_token_words(tokenizer()))
    text_only = not DIALECTS[scenario.target.api].takes_messages
    sources: dict[str, Source] = {**scenario.dataset.mix} or {"": scenario.dataset}
    datasets = []
    for name, source in sources.items():
        notes: list[str] = []
        corpus = None
        conversations: Generated | Recorded
        if source.generated:
            conversations = Generated(source, scenario.seed, name)
            if source.kind == "sonnet":
                text = source.path and _read_prose(source.path, notes)
                corpus = text_corpus(words(), tokenizer(), text)
            else:
                corpus = random_corpus(words())
        else:
            conversations = Recorded(source, scenario.seed, name, tokenizer, text_only=text_only)
            notes += conversations.notes
            corpus = random_corpus(words()) if conversations.needs_corpus else None

        dataset = Dataset(name or None, source, conversations, corpus=corpus, notes=notes)
        if isinstance(source, Tenant):
            dataset.weight, dataset.model = source.weight, source.model
        if corpus is not None:
            dataset.exact = is_exact(corpus, tokenizer())
            if tokenizer().exact and not dataset.exact:
                notes.append(
                    f"Prompt lengths are approximate: {tokenizer()} joins tokens across spaces."
                )
        datasets.append(dataset)
    return datasets


def _read_prose(location: str, notes: list[str]) -> str:
    text = read_text(location, _MOST_TEXT_CHARS, notes)
    if len(text.split(" ")) < 2 or text.isspace():
        raise InputError(f"{mask_url(location)} has no words to make sonnet prompts from.")
    return text
