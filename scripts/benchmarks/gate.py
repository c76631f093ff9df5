"""How often the gate raises a false alarm, and how often it misses a change."""

from scripts.benchmarks.options import Options
from tests.support.nights import (
    KINDS,
    PASTS,
    SHAPES,
    calm_codes,
    creep_caught,
    false_alarms,
    step_caught,
)


def gate(options: Options) -> None:
    """The gate's false alarms and misses, over simulated histories with 3% noise and with others."""
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for kind in KINDS:
        alarms = false_alarms(kind, seeds)
        print(f"{kind}, {len(seeds)} histories for each figure; a fifth for other noise")
        print(f"  false alarms: {alarms.mean():.1%} of nights; {alarms[0]:.1%} of second nights")
        for name, past in PASTS.items():
            print(f"  20% step caught after {name}: {step_caught(kind, past, seeds):.1%}")
        for calm in (1, 10):
            caught = creep_caught(kind, calm, seeds)
            print(f"  3% creep from night {calm + 1}, caught before 25%: {caught:.1%}")
        for noise, shape in [
            (0.01, "normal"),
            *((0.06, shape) for shape in SHAPES),
            (0.1, "normal"),
        ]:
            codes = calm_codes(kind, seeds[::5], noise=noise, shape=shape)
            early, late = codes[:, :9], codes[:, 9:]
            print(
                f"  false alarms with {noise:.0%} {shape} noise: {(early != 0).mean():.1%} of nights "
                f"2 to 10; {(late != 0).mean():.1%} of later ones, {(late == 3).mean():.1%} with exit 3"
            )
        caught = step_caught(kind, [1] * 10, seeds, noise=0.06)
        print(f"  20% step with 6% noise caught after ten nights: {caught:.1%}")
