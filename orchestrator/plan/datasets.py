"""Loads the scenario's dataset, or each one of its mix, ready for planning."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from orchestrator.console import counted, waiting
from orchestrator.errors import InputError
from orchestrator.prompts.agent import Agents
from orchestrator.prompts.corpora import is_exact, random_corpus, single_token_words, text_corpus
from orchestrator.prompts.generated import TEMPLATE_TOKENS, Generated
from orchestrator.prompts.media import Attachments
from orchestrator.prompts.template import Template
from orchestrator.prompts.tokenizer import NONE, Tokenizer
from orchestrator.readers.account import Account
from orchestrator.readers.files.rows import read_text
from orchestrator.readers.reading import Reading
from orchestrator.readers.recorded import Alter, Recorded
from orchestrator.scenario.schema import Scenario, Source, Tenant
from orchestrator.scenario.secrets import mask_url
from orchestrator.scenario.tenants import key_of, target_of
from workers.dialects import DIALECTS
from workers.model.assignment import Sender
from workers.model.corpus import Corpus
from workers.model.session import Step

_MOST_TEXT_CHARS = 2_000_000


@dataclass
class Dataset:
    name: str | None  # within a mix
    source: Source
    sessions: Generated | Recorded
    attachments: Attachments
    weight: float = 1  # its share of the load's sessions; 0 with a rate, or as a chain's later step
    rate: float | None = None  # of its own sessions a second
    chain: str | None = None
    following: tuple[int, ...] = ()  # the datasets of the later steps, if it is a chain's first
    talks: bool = True  # whether it is answered in text
    corpus: Corpus | None = None
    exact: bool = False  # its prompts are generated, and have just the length planned
    notes: list[str] = field(default_factory=list)
    digest: str | None = None  # of what was read from a file
    too_long: int = 0  # how many of its requests `dataset.too_long` applied to
    account: Account | None = None  # of how a file was read
    plain_text: bool = True  # a request is one prompt, whose tokens the server counts once

    @property
    def kind(self) -> str:
        if self.source.kind or self.source.generated:
            return self.source.kind or "random"
        timed = self.sessions.timestamps_s is not None
        return (
            "trace" if timed or self.corpus else "sessions" if self.sessions.has_pauses else "file"
        )

    @property
    def size_words(self) -> str:
        return counted(self.sessions.rows or 0, "session" if self.sessions.has_pauses else "row")

    def session(self, position: int, salt: str | None, alter: Alter | None = None) -> list[Step]:
        if not isinstance(self.sessions, Recorded):
            return self.sessions.session(position, salt)
        if self.source.cache_bust:
            return self.sessions.session(position, salt, alter=alter)
        return self.sessions.session(position, None, salt or "", alter)

    def sender(self, model: str | None, salt: str) -> Sender:
        salt = f"{salt}/{self.name}"
        corpus = self.corpus and replace(self.corpus, salt=salt)
        source = self.source
        return Sender(
            self.name,
            model,
            corpus,
            self.attachments.stocks,
            salt,
            chain=self.chain,
            prompt=source.prompt if isinstance(source, Tenant) else None,
        )

    @property
    def shared_tokens(self) -> int | None:
        """The length of the prefix that first prompts share, if the plan sets it."""
        plain = self.source.generated and not (self.sessions.has_pauses or self.attachments.stocks)
        return self.source.prefix_tokens if plain and self.plain_text else None

    def reuse_note(self, sessions: int) -> str | None:
        rows = self.sessions.rows
        if rows is None or sessions <= rows:
            return None
        title = f"The dataset {self.name}" if self.name else "The dataset"
        times = f"{sessions / rows:.1f} times over"
        note = f"{title} has {counted(rows, 'row')}, so it is reused ({times})."
        if self.source.cache_bust is False:
            return f"{note} With cache_bust=false, repeats may hit the server's prefix cache."
        return f"{note} Each repeat is made new, so that it misses the server's prefix cache."


@waiting("Reading the dataset")
def load_datasets(
    scenario: Scenario,
    tokenizer: Callable[[], Tokenizer],
    contexts: list[int | None],
    template: Callable[[str], Template | None] = lambda _: Template(),
) -> list[Dataset]:
    """The tokenizer is loaded only if a dataset calls for it, and so is its `template`."""
    words = cache(lambda: single_token_words(tokenizer()))
    seed, datasets = scenario.seed, []
    for (name, source), context in zip(scenario.dataset.sources.items(), contexts, strict=True):
        notes: list[str] = []
        dialect, chain = DIALECTS[target_of(scenario, name).api], scenario.dataset.chain_of(name)
        corpus, digest, account, too_long = None, None, None, 0
        sessions: Generated | Recorded
        if source.kind == "agent":
            sessions, corpus = Agents(source, seed, name, dialect, context), random_corpus(words())
        elif source.generated:
            sessions = Generated(source, seed, name, dialect)
            longest = sessions.longest + TEMPLATE_TOKENS * ("messages" in dialect.takes)
            if context and longest > context and dialect.talks:
                notes.append(
                    f"A request comes to about {longest:,} tokens, and the model's context is "
                    f"{context:,}, so the server may refuse it. Lower dataset.input_tokens."
                )
            if source.kind == "sonnet":
                text = source.path and _read_prose(source, notes)
                corpus, digest = text_corpus(words(), tokenizer(), text), text and _digest_of(text)
            elif not dialect.uploads:
                corpus = random_corpus(words())
        else:
            reading = Reading(scenario, name, tokenizer, context, partial(template, name))
            # The steps of a chain shuffle alike, so that those of one file get the same row.
            sessions, digest = Recorded(reading, seed, chain or name, tokenizer), reading.digest
            notes, too_long, account = notes + sessions.notes, reading.too_long, reading.account
            corpus = random_corpus(words()) if sessions.needs_corpus else None

        attachments = Attachments(source, seed, name, uploads=dialect.uploads)
        dataset = Dataset(name or None, source, sessions, attachments, corpus=corpus, notes=notes)
        dataset.digest, dataset.too_long, dataset.account = digest, too_long, account
        batched = "batches" in dialect.takes and source.batch > 1
        reworded = isinstance(source, Tenant) and source.prompt is not None
        dataset.plain_text = not (
            "documents" in dialect.takes or batched or reworded or dialect.uploads
        )
        dataset.chain, dataset.talks = chain, dialect.talks
        if chain and sessions.mean_steps > 1:
            raise InputError(
                f"{key_of(name)} is a step of the chain {chain}, which is one request, but it has "
                "sessions of several. Give it single prompts."
            )
        if corpus is not None:
            dataset.exact = is_exact(corpus, tokenizer())
            if tokenizer().exact and not dataset.exact:
                notes.append(
                    f"Prompt lengths are approximate: {tokenizer()} has tokens that span spaces."
                )
        datasets.append(dataset)
    return datasets


def with_shares(scenario: Scenario, datasets: list[Dataset]) -> list[Dataset]:
    """With the weights and rates of the mix. A chain's go to its first step."""
    keys, found = scenario.dataset, []
    if not keys.mix:
        return datasets
    for dataset in datasets:
        chain, changes = keys.chains.get(dataset.chain or ""), dict[str, Any]()
        if chain and chain.steps[0] != dataset.name:
            changes = {"weight": 0}
        elif flow := chain or keys.mix.get(dataset.name or ""):
            rate = flow.rate and flow.rate / dataset.sessions.mean_steps
            changes = {"weight": 0 if rate else flow.weight, "rate": rate}
            changes["following"] = tuple(
                map(list(keys.mix).index, chain.steps[1:] if chain else ())
            )
        found.append(dataclasses.replace(dataset, **changes) if changes else dataset)
    return found


@waiting("Reading the dataset")
def content_digest(scenario: Scenario, name: str) -> str:
    """The `digest` that a dataset from a file would have, found without any server."""
    if (source := scenario.dataset.sources[name]).generated:
        return _digest_of(_read_prose(source, []))
    return Reading(scenario, name, lambda: NONE, None).digest_only()


def _digest_of(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _read_prose(source: Source, notes: list[str]) -> str:
    text = read_text(source.path or "", source.encoding, _MOST_TEXT_CHARS, notes)
    if len(text.split(" ")) < 2 or text.isspace():
        raise InputError(f"{mask_url(source.path or '')} has no words to make sonnet prompts from.")
    return text
