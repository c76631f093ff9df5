"""Chooses each probe from what the earlier ones showed, so that it fits any server's speed.

Answers end by themselves, since a server may go on with one that we hang up on. Lengths here are
as the server counts them.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from orchestrator.calibration import cache_size
from orchestrator.calibration.ceilings import ceilings_of, peak_of
from orchestrator.calibration.experiment import Experiment
from orchestrator.calibration.prober import ExperimentFailedError, Prober, lengths_around
from orchestrator.console import counted, say
from orchestrator.store.twin import Bound
from orchestrator.twin.traffic import Traffic

_SHORT, _LONGEST = 16, 65_536  # prompts, without the server's template
_WIDEST = 1100  # past vLLM's 1,024
_APART_S = 0.001  # between the requests of a wave
_FEWEST_STEPS, _MOST_STEPS = 16, 48  # that a wave's streams all take together
_MOST_FULL_STREAMS, _MOST_MIXED_STREAMS, _MIXED_REQUESTS = 96, 64, 50
# For each: its streams as a share of the most, and its time for prompts over that for answers.
_MIXES = (1.15, 0.6), (0.6, 0.15), (0.6, 2.5)


class Probes:
    def __init__(self, prober: Prober) -> None:
        self.cache_tokens, self.block_tokens = Bound(0), cache_size.USUAL_BLOCK
        self._prober = prober
        self._step_tokens = math.inf  # of prompts, that are read for each step of a stream
        self._token_s = dict[int, float]()  # by the number of streams

    def run(self) -> None:
        """Each phase may go on until its share of the budget is spent, with what the others left."""
        for about, until, phase in (
            ("One request at a time, with ever longer prompts", 0.13, self._alone),
            ("Ever more streams", 0.27, self._wide),
            ("Prompts beside streams", 0.35, self._beside),
            ("Ever more context", 0.53, self._full),
            ("A full KV cache", 0.58, self._overflow),
            ("Mixed traffic", 0.65, self._mixed),
            ("The prefix cache", 0.68, self._cache),
        ):
            self._prober.allow(until)
            with suppress(ExperimentFailedError):
                if self._prober.is_open and (found := "; ".join(phase())):
                    say(f"  {about}: {found}.")

    def _alone(self) -> Iterator[str]:
        prober = self._prober
        prober.warm_up()
        tokens, output = _SHORT, 10
        with suppress(ExperimentFailedError):
            while True:
                prompt = min(prober.template + tokens, prober.context - output)
                each_s = prober.first_token_s(prompt) + output * prober.token_s
                times = 3 if each_s < prober.left_s / 25 else 1
                traffic = Traffic.of(0.01, [prompt] * times, output)
                traffic = replace(traffic, parent=np.arange(times) - 1)
                experiment = prober.send(f"{prompt:,} tokens alone", "alone", traffic)
                # The server may have cut the prompt short.
                if experiment.traffic.prompt.max(initial=0) < 0.7 * prompt:
                    prober.experiments.pop()
                    prober.context = prober.longest
                tokens *= 4 if tokens < 64 else 2
                next_s = prober.first_token_s(prober.template + tokens)
                is_last = prompt + output >= prober.context or tokens > _LONGEST
                if is_last or next_s > min(prober.left_s / 1.5, 0.03 * prober.budget_s):
                    break
        yield f"up to {counted(prober.longest, 'token')}"

    def _wide(self) -> Iterator[str]:
        prober, streams, joining = self._prober, 1, 0.0
        token_s, prompt = prober.token_s, prober.template + _SHORT
        self._token_s[1] = token_s
        steps = int(np.clip(prober.left_s / 25 / token_s, _FEWEST_STEPS, _MOST_STEPS))
        peak = None
        with suppress(ExperimentFailedError):
            # If only one or two were held, they may merely have missed a batch that had just begun.
            while streams < min(_WIDEST, prober.cap) and not (
                peak and peak.held and peak.streams < streams - 2
            ):
                wider = min(_WIDEST, prober.cap, streams + 1 if streams < 4 else 2 * streams)
                wider = wider if wider < 1024 else min(_WIDEST, prober.cap)
                output = min(
                    steps + round(1.3 * joining * wider / streams), prober.context - prompt - 8
                )
                if 1.7 * output * token_s + wider * prober.read_s(prompt) > prober.left_s:
                    break
                streams, places = wider, np.arange(wider)
                wave = Traffic.of(_APART_S * places, [prompt] * wider, output + 8 * places // wider)
                experiment = prober.send(counted(wider, "stream"), "wide", wave)
                peak, timings = peak_of(experiment), experiment.timings
                token_s = self._token_s[peak.streams] = experiment.token_s
                oldest_s = timings.chunks_s[: timings.chunks[0]]
                joining = (oldest_s < timings.first_s.max()).sum() * timings.tokens_a_chunk
        most = self._most_streams
        yield f"at most {most:,} ran at once" if peak and peak.held else f"{most:,} ran at once"

    def _beside(self) -> Iterator[str]:
        prober, rng = self._prober, np.random.default_rng(0)
        if not (streams := min(3, self._most_streams - 1)):
            return
        token_s, short = 1.2 * self._token_s_at(streams + 1), prober.template + _SHORT
        # A request may be as long as the whole KV cache, and the streams need some of that.
        most = max(prober.longest // 2, prober.longest - streams * 300)
        long = prober.prompt_for(prober.left_s / 8, most)
        for prompts in ([long], [long // 3], [short + long // 32] * 8, [long]):
            prompts = [max(short, each) for each in prompts]
            # With the smallest token budget, each step reads only this much.
            reading = (
                sum(prompts) / min(self._step_tokens, 512)
                if self._step_tokens < math.inf
                else long / 128
            )
            output = min(round(16 + 5 * len(prompts) + 1.2 * reading), prober.context - short)
            if output * token_s + sum(map(prober.read_s, prompts)) > prober.left_s:
                continue
            after_s = np.append(
                _APART_S * np.arange(streams), token_s * rng.uniform(0, 2, len(prompts))
            )
            after_s[streams] += prober.first_token_s(streams * short) + 4 * token_s
            outputs = np.array([output] * streams + [2] * len(prompts))
            traffic = Traffic.of(after_s, [short] * streams + prompts, outputs)
            traffic.parent[streams + 1 :] = np.arange(streams, len(traffic) - 1)
            experiment = prober.send(f"{prompts[0]:,} tokens beside streams", "beside", traffic)
            if prompts == [long] and experiment.counted.all():
                self._step_tokens = long / max(1, _steps_beside(experiment, streams) - 1)
        yield (
            f"a prompt of {long:,} tokens took about {counted(round(long / self._step_tokens), 'step')}"
            if self._step_tokens < math.inf
            else ""
        )

    def _full(self) -> Iterator[str]:
        prober, widest = self._prober, self._most_streams
        longest = prober.longest - _MOST_STEPS
        total = 2 * ceilings_of(prober.experiments)[2].context_tokens
        total = max(total, round(prober.left_s / 25 / prober.read_s(512) * 512))
        with suppress(ExperimentFailedError):
            while widest > 1 and not ceilings_of(prober.experiments)[1].reached:
                total = min(total, widest * longest)
                streams = min(widest, max(_MOST_FULL_STREAMS, math.ceil(total / longest)))
                places = np.arange(streams)
                # Each has to last until the last one has begun.
                reading = 1.25 * total / max(32, min(self._step_tokens, total) - streams)
                output = (_FEWEST_STEPS + reading * (1 - places / streams)).astype(np.int64)
                prompt = min(total // streams, prober.context - int(output[0]))
                if prompt < prober.template + _SHORT:
                    break
                wave = Traffic.of(_APART_S * places, [prompt] * streams, output)
                experiment = prober.send(
                    f"{counted(streams, 'stream')} of {prompt:,} tokens", "full", wave
                )
                growth = min(4.5, prober.left_s / (1.5 * experiment.took_s))
                if growth < 1.3 or total >= widest * longest:
                    break
                total = round(total * growth)
        _, kv, probed = ceilings_of(prober.experiments)
        yield f"{'it held at most' if kv.reached else 'it held'} {counted(probed.context_tokens, 'token')}"

    def _overflow(self) -> Iterator[str]:
        """Prompts that just fit, with answers that do not. That shows whether room is kept for those."""
        prober, kv = self._prober, ceilings_of(self._prober.experiments)[1]
        streams = int(min(0.9 * self._most_streams, 256, kv.value / (prober.template + 200)))
        if not kv.reached or streams < 2:
            return
        each, token_s = kv.value // streams, prober.experiments[-1].token_s
        spare_s = prober.left_s - streams * prober.read_s(each)
        output = int(min(0.5 * each, spare_s / 2.5 / token_s))
        if output >= _FEWEST_STEPS and each + output // 2 <= prober.longest:
            wave = Traffic.of(_APART_S * np.arange(streams), [each - output // 2] * streams, output)
            peak = peak_of(prober.send("The KV cache overflowing", "full", wave))
            yield "streams were put aside" if peak.preempted else "requests waited"

    def _mixed(self) -> Iterator[str]:
        """Closed loops. A slow server gets all the time that is left, since it answers few in that."""
        prober, rng, requests = self._prober, np.random.default_rng(1), 0
        for left, (busy, reading) in zip((3, 2, 1), _MIXES, strict=True):
            streams = max(1, round(busy * min(self._most_streams, _MOST_MIXED_STREAMS)))
            seconds, token_s = prober.left_s / left, self._token_s_at(streams)
            output = np.clip(seconds / 9 / token_s, 6, 150 if reading < 1 else 24)
            prompt = prober.prompt_for(reading * output * token_s / streams, prober.longest // 3)
            lengths = lengths_around(prober, prompt, output, 3 * streams + _MIXED_REQUESTS, rng)
            traffic = Traffic.of(0, *lengths).in_slots(
                min(prober.cap, streams), 0, output * token_s
            )
            begin_s = max(seconds / 2, seconds - 3 * (1 + reading) * output * token_s)
            requests += len(prober.send("Mixed traffic", "mixed", traffic, begin_s=begin_s).traffic)
        yield counted(requests, "request")

    def _cache(self) -> Iterator[str]:
        self.cache_tokens, self.block_tokens = cache_size.measured(self._prober)
        size = self.cache_tokens
        bound = "about" if size.reached else "at least"
        yield f"it kept {bound} {counted(size.value, 'token')}" if size.value else "there is none"

    @property
    def _most_streams(self) -> int:
        return min(self._prober.cap, ceilings_of(self._prober.experiments)[0].value)

    def _token_s_at(self, streams: int) -> float:
        known = self._token_s or {1: self._prober.token_s}
        return float(np.interp(streams, sorted(known), [known[each] for each in sorted(known)]))


def _steps_beside(experiment: Experiment, newcomer: int) -> float:
    """How many tokens the oldest stream got while the newcomer waited for its first."""
    timings, times = experiment.timings, experiment.times
    oldest_s = timings.chunks_s[: timings.chunks[0]]
    within = (oldest_s > times.sent_s[newcomer]) & (oldest_s <= times.first_s[newcomer])
    return float(within.sum() * timings.tokens_a_chunk)
