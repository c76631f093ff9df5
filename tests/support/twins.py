"""Twins of simulated servers, calibrated in virtual time."""

from contextlib import closing, contextmanager

from msgspec.structs import replace

from orchestrator.calibration.calibrate import from_server
from orchestrator.calibration.prober import Prober
from orchestrator.calibration.sender import ProbeSender
from orchestrator.prompts.corpora import random_corpus, single_token_words
from orchestrator.prompts.tokenizer import NONE
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.read import build
from orchestrator.scenario.schema import Scenario, TargetKeys
from orchestrator.store.folder import Folder
from orchestrator.store.twin import TWIN, Bound, Extent, Model, ModelError, Twin
from orchestrator.virtual.servers import replica_url
from orchestrator.virtual.world import VirtualWorld
from tests.support.virtual import engine, settings
from workers.engine.service import Service
from workers.engine.settings import Settings
from workers.engine.wording import MODEL


@contextmanager
def virtual_sender(flags, new_service=Service, cap=None):
    scenario = build(settings(engine(**flags)))
    with closing(VirtualWorld(new_service)) as world:
        world.start_servers(scenario)
        target = resolve_target(scenario, [replica_url(0)])
        corpus = random_corpus(single_token_words(NONE))
        yield ProbeSender(world, target, MODEL, corpus, cap), scenario


def calibrated(flags, new_service=Service, *, budget_s=240, cap=None, context=None, runs=()):
    """Returns the twin, and the records of its probes."""
    with virtual_sender(flags, new_service, cap) as (sender, scenario):
        twin = from_server(Prober(sender, budget_s, context), scenario, runs)
    return replace(twin, served=MODEL), sender.records


def exact_twin(speed_error=0.04, **flags):
    """Of the simulator with these flags, with no calibration."""
    own = Settings(**flags)
    model = Model(
        costs=own.costs(),
        scheduling=own.scheduling,
        late_steps=own.late_steps,
        max_streams=Bound(own.max_batch, True),
        batch_tokens=Bound(own.batch_tokens, True),
        kv_tokens=Bound(min(own.kv_tokens, 10**7), True),
        cache_tokens=Bound(own.cache_tokens, True),
    )
    return Twin(
        start_ns=0,
        scenario=Scenario(TargetKeys(url="http://calibrated:8000")),
        served=MODEL,
        model=model,
        probed=Extent(8000, own.max_batch, 10**6),
        error=ModelError(speed_error, 0.05, 0.01),
    )


def saved(twin, path):
    Folder.at(str(path)).write_json(TWIN, twin)
    return f"twin.path={path}"
