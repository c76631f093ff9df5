"""What a search raises: the whole load, one tenant's rate, or that of the tenants with none of their own."""

from orchestrator.console import first_of
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Chain, Scenario, Tenant
from orchestrator.scenario.tenants import (
    flows_of,
    has_only_own_rates,
    name_in,
    own_rates,
    requests_in,
    requests_per_s,
)
from orchestrator.store.summary import Group, Summary

_PROMPT_TOKEN = 0.1  # its work, as a share of an output token's


def raised_tenant(scenario: Scenario) -> str | None:
    """A chain that is all of the load is raised as a tenant is, so that its rate is in sessions."""
    flows = flows_of(scenario)
    if len(flows) == 1 and scenario.dataset.chains and scenario.search.over == "rate":
        return name_in(next(iter(flows)))
    return scenario.search.tenant


def _raised(scenario: Scenario) -> tuple[str, Tenant | Chain] | None:
    name = raised_tenant(scenario)
    return next(
        ((key, each) for key, each in flows_of(scenario).items() if name_in(key) == name), None
    )


def load_key(scenario: Scenario) -> str:
    raised = _raised(scenario)
    return f"{raised[0]}.rate" if raised else f"load.{scenario.search.over}"


def fixed_rates(scenario: Scenario) -> dict[str, float]:
    """By the names of the tenants and chains that stay as they are."""
    if has_only_own_rates(scenario) and not _raised(scenario):
        return {}
    rates = own_rates(scenario).items()
    return {
        name_in(key).removesuffix(".rate"): rate for key, rate in rates if key != load_key(scenario)
    }


def fixed_words(rates: dict[str, float]) -> str:
    return first_of([f"{name} at {rate:,g}/s" for name, rate in rates.items()], 6, " and ")


def check_raised(scenario: Scenario) -> None:
    if (rates := own_rates(scenario)) and scenario.search.over != "rate":
        raise InputError(f"{next(iter(rates))} sets a rate, so search.over must be rate too.")
    if raised := _raised(scenario):
        for key in (
            key for key, each in flows_of(scenario).items() if key != raised[0] and not each.rate
        ):
            raise InputError(
                f"search.tenant keeps the other tenants as they are, so give {key} a rate."
            )
    if scenario.search.demand and fixed_rates(scenario):
        raise InputError(
            "search.demand divides by a capacity, and this search's leaves out the tenants that stay "
            "fixed. Remove it, or give every tenant a rate and remove search.tenant."
        )


def given_load(scenario: Scenario) -> float | None:
    """From which the search starts."""
    if raised := _raised(scenario):
        return raised[1].rate or scenario.load.rate
    if has_only_own_rates(scenario):
        return requests_per_s(scenario)
    given: float | None = getattr(scenario.load, scenario.search.over)
    return given


def set_load(scenario: Scenario, load: float) -> None:
    over = scenario.search.over
    if raised := _raised(scenario):
        raised[1].rate, raised[1].weight, scenario.load.rate = load, 1, None
    elif has_only_own_rates(scenario):  # they keep their proportions
        factor = load / (requests_per_s(scenario) or 1)
        for each in flows_of(scenario).values():
            each.rate = (each.rate or 0) * factor
    else:
        setattr(scenario.load, over, int(load) if over == "concurrency" else load)


class Part:
    """The raised part of a point's load, where that is not all of its requests."""

    def __init__(self, own: list[Group], others: list[Group], requests_each: int) -> None:
        self._own, self._others, self._each = own, others, requests_each
        self.count = sum(group.requests for group in own) / requests_each
        self.offered_per_s = sum(g.throughput.offered_per_s or 0 for g in own) / requests_each

    def finished_per_s(self) -> float | None:
        """How much of it would fit, by what an overloaded server did: the others must be served first."""
        done = sum(group.throughput.requests_per_s or 0 for group in self._own)
        if not (work := sum(map(_work_per_s, self._own))):
            return None
        rates = ((each.throughput, _work_per_s(each)) for each in self._others)
        owed = sum(
            per_s * ((of.offered_per_s or 0) / of.requests_per_s - 1)
            for of, per_s in rates
            if of.requests_per_s
        )
        fits = done * (1 - max(0, owed) / work) / self._each
        return fits if fits > 0 else None


def _work_per_s(group: Group) -> float:
    rates = group.throughput
    return (rates.output_tokens_per_s or 0) + _PROMPT_TOKEN * (rates.input_tokens_per_s or 0)


def tokens_per_s_at(scenario: Scenario, load: float, met: list[Summary]) -> float | None:
    """Each dataset's rate times its mean answer, since a short point's own tokens/s are too noisy."""
    keys, fixed, raised = scenario.dataset, fixed_rates(scenario), _raised(scenario)
    if not (fixed or raised):  # the load is all of the requests
        output = sum(each.tokens.output or 0 for each in met)
        recorded = sum(each.requests.recorded for each in met)
        return round(load * output / recorded, 3) if output else None
    fixed_per_s = own_tokens = own_requests = 0.0
    for name in keys.mix:
        rates = [
            each.groups["dataset"][name].throughput
            for each in met
            if name in each.groups.get("dataset", {})
        ]
        tokens = sum(each.output_tokens_per_s or 0 for each in rates)
        requests = sum(each.requests_per_s or 0 for each in rates)
        if (rate := fixed.get(keys.chain_of(name) or name)) is None:
            own_tokens, own_requests = own_tokens + tokens, own_requests + requests
        elif requests:
            fixed_per_s += rate * tokens / requests
    steps = requests_in(raised[1]) if raised else 1
    return round(fixed_per_s + load * steps * own_tokens / max(own_requests, 1e-9), 3) or None


def part_of(scenario: Scenario, summary: Summary) -> Part | None:
    keys, fixed, raised = scenario.dataset, fixed_rates(scenario), _raised(scenario)
    if not (fixed or raised):
        return None
    own, others = list[Group](), list[Group]()
    for name, group in summary.groups.get("dataset", {}).items():
        (others if (keys.chain_of(name) or name) in fixed else own).append(group)
    return Part(own, others, requests_in(raised[1]) if raised else 1)
