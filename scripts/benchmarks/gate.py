"""How often the gate raises a false alarm, and how often it misses a change."""

from argparse import Namespace

from tests.support.nights import KINDS, PASTS, creep_caught, false_alarms, step_caught


def gate(options: Namespace) -> None:
    """The gate's false alarms and misses, over simulated histories with 3% noise between nights."""
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for kind in KINDS:
        alarms = false_alarms(kind, seeds)
        print(f"{kind}, {len(seeds)} histories for each figure")
        print(f"  false alarms: {alarms.mean():.1%} of nights; {alarms[0]:.1%} of second nights")
        for name, past in PASTS.items():
            print(f"  20% step caught after {name}: {step_caught(kind, past, seeds):.1%}")
        for calm in (1, 10):
            caught = creep_caught(kind, calm, seeds)
            print(f"  3% creep from night {calm + 1}, caught before 25%: {caught:.1%}")
        print(f"  false alarms with 6% noise: {false_alarms(kind, seeds, noise=0.06).mean():.1%}")
