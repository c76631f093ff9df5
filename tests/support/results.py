"""What tests ask of a run."""

from orchestrator.store.manifest import Ending


def times_ms(result, column):
    """A column of the records, in milliseconds from the start of the run."""
    return [(at_ns - result.summary["start_ns"]) / 1e6 for at_ns in result.records[column]]


def adds_up(summary):
    counts = summary["requests"]
    return counts["planned"] == sum(count for name, count in counts.items() if name != "planned")


def stop_when(condition):
    """A stop rule that ends a long run, as Ctrl-C would, once its counters meet the condition."""
    return lambda _, counters: Ending("interrupted") if condition(counters) else None
