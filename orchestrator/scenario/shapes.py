"""Checks the layout of the servers that we start, and the events that act on them."""

from orchestrator.errors import InputError
from orchestrator.scenario.schema import PoolKeys, Scenario

_MOST_EVENTS = 1000


def check_shape(scenario: Scenario) -> None:
    serve = scenario.serve
    if serve.engine is None and (serve.routed or serve.nodes > 1):
        raise InputError(
            "serve.router, nodes, prefill and decode apply only to servers that we start; set serve.engine."
        )
    if serve.split and PoolKeys() in (serve.prefill, serve.decode):
        raise InputError(
            "serve.prefill and serve.decode go together; give each its replicas and gpus."
        )
    if serve.split and serve.replicas > 1:
        raise InputError(
            "serve.prefill and serve.decode have their own replicas; remove serve.replicas."
        )
    if serve.split and serve.engine == "llamacpp":
        raise InputError("llama.cpp cannot split prefill from decode; use vllm, sglang or command.")
    if serve.split and serve.engine in ("vllm", "sglang") and serve.router_kind != serve.engine:
        raise InputError(
            f"pools of {serve.engine} need its own router: behind the other engine's, both pools "
            "would generate the whole answer. Remove serve.router.kind."
        )
    nodes = max(serve.nodes, serve.prefill.nodes or 1, serve.decode.nodes or 1)
    if nodes > 1 and serve.engine in ("llamacpp", "simulator"):
        raise InputError(
            f"serve.engine={serve.engine} runs on one node; use vllm, sglang or command."
        )


def replicas_of_events(scenario: Scenario) -> list[int | None]:
    """The replica that each event is for. `add` brings back one that was killed, or else a new one."""
    found: dict[int, int | None] = {}
    count = scenario.twin.replicas if scenario.predicts else len(scenario.serve.roles)
    dead = list[int]()
    for place, event in sorted(enumerate(scenario.events), key=lambda pair: pair[1].at or 0):
        key, number = f"events[{place}]", event.replica
        if event.action == "add":
            number = [*dead, count][0] if number is None else number
            if number != count and number not in dead:
                raise InputError(
                    f"{key} cannot add replica {number}: only a killed one, or the next new one ({count})."
                )
            if number == count and not (scenario.serve.routed or scenario.predicts):
                raise InputError(
                    f"{key} adds a new replica, which only a router can use; set serve.router."
                )
            if number == count and scenario.serve.split and scenario.serve.router_kind == "vllm":
                raise InputError(
                    f"{key} adds a new replica, and vllm-router takes none into a pool. Remove the "
                    "event, or kill a replica first and add that again."
                )
            count, dead = max(count, number + 1), [each for each in dead if each != number]
        elif event.action != "http":
            number = number or 0
            if number >= count or number in dead:
                raise InputError(
                    f"{key}: replica {number} is not running at that time. Replicas are numbered from 0."
                )
            dead += [number] * (event.action == "kill")
        found[place] = number
    return [found[place] for place in range(len(found))]


def check_events(scenario: Scenario) -> None:
    load = scenario.load
    if len(scenario.events) > _MOST_EVENTS:
        raise InputError(f"events is past the limit of {_MOST_EVENTS:,}.")
    for place, event in enumerate(scenario.events):
        key = f"events[{place}]"
        if event.at is None or event.action is None:
            raise InputError(
                f"{key} needs a time and an action, like {{at: 60s, action: kill, replica: 0}}."
            )
        if (event.action == "http") != (event.url is not None):
            raise InputError(f"{key}: the action http needs a url, and no other takes one.")
        if (event.action == "pause") != (event.duration is not None):
            raise InputError(f"{key}: the action pause needs a duration, and no other takes one.")
        if event.action != "http" and not (scenario.serve.engine or scenario.predicts):
            raise InputError(
                f"{key}: we {event.action} only replicas that we started (serve.engine). For others, "
                "use the action http with a url that does it."
            )
        if load.length_s is not None and event.at >= load.warmup + load.length_s:
            raise InputError(
                f"{key} is at {event.at:g} s, after the load has ended; move it, or lengthen the load."
            )
    replicas_of_events(scenario)
