"""A twin, and how it did in its check: as text and as report.html."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np

from orchestrator.console import counted, duration, number, one_line, percent
from orchestrator.errors import Exit
from orchestrator.reports.charts import BLUE, GREY, ORANGE, PALETTE, figure, trace
from orchestrator.reports.page import Conclusion, Page, Section
from orchestrator.reports.run_page import scenario_sections, subtitle
from orchestrator.reports.sentences import SIMULATED
from orchestrator.reports.tables import Table, aligned
from orchestrator.store.folder import Folder
from orchestrator.store.twin import FIGURES, Bound, Twin
from orchestrator.twin.replay import replay
from orchestrator.twin.traffic import Traffic
from workers.model.target import Json

_SCHEDULINGS = {
    "mixed": "a step both decodes and reads prompts",
    "prefill_first": "prompts first, while the streams stand still",
}
_ROUGH = 0.15  # an error in speed
_ADMISSIONS = {"prompt": "its prompt fits", "answer": "its prompt and its answer fit"}


def exit_code_of(twin: Twin) -> Exit:
    return Exit.INVALID if twin.problems else Exit.OK


def twin_text(twin: Twin, folder: Folder) -> str:
    parts = [SIMULATED * twin.simulated]
    if not twin.problems:
        parts.append("\n".join(f"{name:<13} {text}" for name, text in facts(twin)))
    parts.append(aligned(check_table(twin)) if twin.checks else "")
    parts.append("\n".join([*(f"warning: {text}" for text in twin.warnings), _verdict(twin)]))
    if not twin.problems:
        parts.append(
            f"Ask it anything, as in: tokenstorm search twin.path={folder} slo.ttft_ms=500"
        )
    return "\n" + "\n\n".join(filter(None, parts))


def twin_page(twin: Twin) -> Page:
    held_back = "Traffic that the fit had not seen. Latencies are in ms."
    spread = "Each check's percentiles, from the 5th to the 95th. On the line, the twin is right."
    fitted = Table(["", ""], [list(fact) for fact in facts(twin)], prose=True)
    answers = [
        Conclusion(
            "Can the twin be trusted?",
            "bad" if twin.problems else "unsure" if _is_rough(twin) else "good",
            _verdict(twin),
        )
    ]
    if not twin.problems:
        answers.append(Conclusion("How far was it probed?", "unsure", probed_words(twin)))
    return Page(
        f"Twin of {one_line(twin.served or 'the target', 80)}",
        subtitle(
            twin.start_ns,
            twin.scenario.output.labels,
            f"probed for {duration(twin.took_s)}" * bool(twin.took_s),
        ),
        answers,
        [
            Section("Warnings", lines=twin.warnings),
            Section("Predicted beside measured", held_back, [check_table(twin)]),
            Section(
                "The same, by percentile",
                spread,
                charts=[_scatter(twin, "ttft_ms"), _scatter(twin, "tpot_ms")],
            ),
            Section(
                "What was fitted",
                "It does not describe this server." * bool(twin.problems),
                [fitted],
            ),
            Section("What a step costs", charts=[] if twin.problems else list(_cost_charts(twin))),
            *scenario_sections("calibrate", twin.scenario),
        ],
        SIMULATED if twin.simulated else None,
    )


def error_words(twin: Twin) -> str:
    return f"±{percent(round(float(np.expm1(twin.error.speed)), 2))}"


def probed_words(twin: Twin) -> str:
    probed = twin.probed
    return (
        f"Up to {counted(probed.streams, 'stream')}, requests of "
        f"{counted(probed.request_tokens, 'token')}, and "
        f"{counted(probed.context_tokens, 'token')} of context in all. A question beyond that gets a "
        "wider interval."
    )


def _is_rough(twin: Twin) -> bool:
    return twin.error.speed > _ROUGH


def _verdict(twin: Twin) -> str:
    if twin.problems:
        return "\n".join(["NO TWIN: it will predict nothing.", *twin.problems])
    worst = max(abs(check.figures["e2e_ms.mean"].error) for check in twin.checks)
    return (
        f"The twin fits{' only roughly' * _is_rough(twin)}: in its check, the mean end-to-end time "
        "was off by "
        f"{percent(round(worst, 3))} at most. "
        f"Its predictions allow for an error of {error_words(twin)} in the server's speed."
    )


def facts(twin: Twin) -> Iterator[tuple[str, str]]:
    model, probed = twin.model, twin.probed
    costs, context = model.costs, min(500, probed.request_tokens)
    alone, full = (costs.decoding_ns(n, n * context) / 1e6 for n in (1, probed.streams))
    yield (
        "A step",
        f"{number(alone)} ms for one stream of {context:,} tokens, and {number(full)} ms for "
        f"{probed.streams:,}",
    )
    tokens = min(2000, probed.request_tokens)
    yield (
        "A prompt",
        f"{number(_alone_ms(twin, tokens))} ms to the first token for {tokens:,} tokens, when idle",
    )
    yield "Scheduling", _SCHEDULINGS[model.scheduling]
    yield "Token budget", _size(model.batch_tokens, "token") + " a step"
    yield "Batch limit", _size(model.max_streams, "stream")
    begins = f"; a request begins once {_ADMISSIONS[model.admission]}" * model.kv_tokens.reached
    yield "KV cache", _size(model.kv_tokens, "token") + begins
    yield (
        "Prefix cache",
        _size(model.cache_tokens, "token") if model.cache_tokens.value else "none was seen",
    )


def check_table(twin: Twin) -> Table:
    rows = [
        [
            f"{one_line(check.name, 50)}, {counted(check.requests, 'request')}" * (place == 0),
            FIGURES[name],
            number(each.predicted),
            number(each.measured),
            f"{each.error:+z.1%}",
        ]
        for check in twin.checks
        for place, (name, each) in enumerate(check.figures.items())
    ]
    return Table(["Check", "figure", "predicted", "measured", "error"], rows)


def _size(size: Bound, unit: str) -> str:
    return counted(size.value, unit) if size.reached else f"at least {counted(size.value, unit)}"


def _alone_ms(twin: Twin, tokens: int) -> float:
    times = replay(Traffic.of(0, [tokens], 1), twin.model.settings())
    return float(times.ms["ttft_ms"][0])


def _scatter(twin: Twin, name: str) -> Json | None:
    title, traces, every = name.removesuffix("_ms").upper(), [], list[float]()
    for check, colour in zip(twin.checks, cycle(PALETTE), strict=False):
        measured, predicted = (
            [getattr(each, side) for each in getattr(check, name)]
            for side in ("measured", "predicted")
        )
        traces.append(trace(one_line(check.name, 30), measured, predicted, colour, "markers"))
        every += measured + predicted
    ends = [min(every, default=1), max(every, default=1)]
    line = trace("equal", ends, ends, GREY, dash="dot") | {"showlegend": False}
    axes = (
        {"title": f"{side} {title}, ms", "type": "log", "tickformat": ",~r"}
        for side in ("measured", "predicted")
    )
    return figure([line, *traces], next(axes), next(axes)) if traces else None


def _cost_charts(twin: Twin) -> Iterator[Json | None]:
    costs, probed = twin.model.costs, twin.probed
    streams, traces = np.unique(np.linspace(1, probed.streams, 64).round()), []
    for context, colour in ((100, BLUE), (min(4000, probed.request_tokens), ORANGE)):
        some = streams[streams * context <= max(context, probed.context_tokens)]
        step_ms = [costs.decoding_ns(each, each * context) / 1e6 for each in some]
        traces.append(trace(f"of {context:,} tokens each", some, step_ms, colour))
    yield figure(traces, "streams", "a step that only decodes, ms")
    tokens = np.linspace(1, probed.request_tokens, 40).astype(int).tolist()
    yield figure(
        [trace("prompt", tokens, [_alone_ms(twin, n) for n in tokens], BLUE)],
        "prompt tokens",
        "TTFT when idle, ms",
    )
