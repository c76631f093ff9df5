"""Plans, and what their clients would send, with no Ray and no server."""

import msgspec

from orchestrator.run.rig import Rig
from orchestrator.scenario.read import build, read_settings
from orchestrator.workload.feed import Feed
from orchestrator.workload.plan import Plan
from workers.orders import Conversation


def plan_of(*overrides):
    scenario = build(read_settings(None, ["dataset.salt=s", *overrides]))
    with Rig(offline=True) as rig:
        return Plan(scenario, rig.datasets(scenario))


def fed(plan, client=0, clients=1):
    """Every conversation that a client is given."""
    feed, talks = Feed(plan, plan.size(clients), client, clients), []
    while True:
        for block in feed.top_up(len(talks), 1e7, 1):
            if block is None:
                return talks
            talks += msgspec.msgpack.decode(block, type=list[Conversation])


def prompts(plan, salt="s"):
    corpus = plan.datasets[0].corpus
    corpus = corpus and msgspec.structs.replace(corpus, salt=salt)
    turns = [turn for talk in fed(plan) for turn in talk.turns]
    return [
        corpus.compose(turn.passages) if corpus else turn.prompt or turn.messages for turn in turns
    ]
