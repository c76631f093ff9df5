"""Plans, and what their clients would send, with no Ray and no server."""

import msgspec

from orchestrator.plan.feed import Feed
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import size_of
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.scenario.read import build, read_settings
from workers.model.session import Session


def plan_of(*overrides):
    scenario = build(read_settings(None, ["dataset.salt=s", *overrides]))
    return Plan(scenario, Setup(scenario, Resources(), offline=True).datasets)


def fed(plan, client=0, clients=1):
    """Every conversation that a client is given."""
    feed, sessions = Feed(plan, size_of(plan, clients), client, clients), []
    while True:
        for block in feed.next_block(len(sessions), 1e7):
            if block is None:
                return sessions
            sessions += msgspec.msgpack.decode(block, type=list[Session])


def prompts(plan, salt="s"):
    corpus = plan.datasets[0].corpus
    corpus = corpus and msgspec.structs.replace(corpus, salt=salt)
    steps = [step for session in fed(plan) for step in session.steps]
    texts = [step.parts[0] if isinstance(step.parts[0], str) else step.parts for step in steps]
    return [corpus.compose(step.parts) for step in steps] if corpus else texts
