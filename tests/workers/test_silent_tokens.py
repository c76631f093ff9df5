"""Scripted engines whose first token comes at 100 ms, and each later step 20 ms after the last."""

import numpy as np
import pytest

from tests.support.folders import START_NS, analysis_of, judged, ns
from tests.support.rows import rows_of
from tests.support.scripted import recorded
from tests.support.server import DONE, event, token, usage
from workers.client.counters import Counters
from workers.model import pace

WORD = " word"


def at_ms(step):
    return 100 + 20 * step


def chat(tokens, late_ms):
    return token, [(0, token(None, "length")), (late_ms, usage(5, tokens) + DONE)]


def llamacpp(tokens, late_ms):
    choices = [{"delta": {}, "finish_reason": "length"}]
    return token, [(late_ms, event({"choices": choices, "usage": {"completion_tokens": tokens}}))]


def messages(tokens, late_ms):
    last = {"delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": tokens}}
    ending = [(late_ms, event({"type": "message_delta", **last}))]
    return lambda text: event({"type": "content_block_delta", "delta": {"text": text}}), ending


def responses(tokens, late_ms):
    last = {"type": "response.completed", "response": {"usage": {"output_tokens": tokens}}}
    ending = [(late_ms, event(last))]
    return lambda text: event({"type": "response.output_text.delta", "delta": text}), ending


SERVERS = [chat, llamacpp, messages, responses]


def played(server, shown, steps=200, late_ms=0, tokens_a_step=1, word=WORD, **options):
    """Only the steps in `shown` give a chunk. The event that holds the usage is `late_ms` late."""
    chunk, ending = server(steps * tokens_a_step, late_ms)
    writes = [(at_ms(step), chunk(word * tokens_a_step)) for step in shown]
    writes += [(at_ms(steps - 1) + after_ms, text) for after_ms, text in ending]
    api = server.__name__ if server in (messages, responses) else "chat"
    return recorded(writes, api=api, **options)


def assert_figures(record, tpot_ms, e2e_ms, silent_ending):
    rows = rows_of([record])[0]
    assert (record.answer, rows.silent_ending[0]) == ("real", silent_ending)
    assert rows.e2e[0] == pytest.approx(e2e_ms, abs=0.001)
    assert [rows.tpot[0], max(pace.tpots_ms(record))] == pytest.approx([tpot_ms] * 2, rel=0.02)


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize(
    ("shown", "silent_ending"),
    [
        (range(20), True),
        (range(1), True),
        (range(190), True),
        (range(199), False),  # only the end-of-text token
        (range(180, 200), False),
        (range(100, 200), False),
        ([*range(10), *range(190, 200)], False),
        (range(90, 110), True),
        ([*range(50, 60), *range(100, 110)], True),
    ],
)
def test_tokens_with_no_chunk_shrink_neither_tpot_nor_the_answer(server, shown, silent_ending):
    assert_figures(played(server, shown), 20, at_ms(199), silent_ending)


def test_an_end_of_text_token_counts_in_a_short_answer():
    assert_figures(played(chat, range(2), steps=3), 20, at_ms(2), False)


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("late_ms", [30, 1000, 3000])
@pytest.mark.parametrize("tokens_a_step", [1, 2, 4])
@pytest.mark.parametrize("word", [WORD, " a", "你好"])
def test_late_usage_lengthens_nothing(server, late_ms, tokens_a_step, word):
    record = played(server, range(50), 50, late_ms, tokens_a_step, word)
    assert_figures(record, 980 / (50 * tokens_a_step - 1), at_ms(49), False)
    assert len(record.chunk_offset_ns) == 50


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize(
    "shown", [range(180, 200), [*range(10), *range(190, 200)], [*range(100), *range(101, 200)]]
)
def test_late_usage_lengthens_nothing_when_the_missing_tokens_came_earlier(server, shown):
    assert_figures(played(server, shown, late_ms=1000), 20, at_ms(199), False)


def test_a_silent_ending_ends_at_the_finish_and_not_at_the_usage():
    assert_figures(played(chat, range(20), late_ms=5000), 20, at_ms(199), True)


@pytest.mark.parametrize("server", SERVERS)
def test_a_silent_ending_under_speculation(server):
    assert_figures(played(server, range(20), tokens_a_step=3), 20 / 3, at_ms(199), True)


@pytest.mark.parametrize("end_ms", [1500, 4080, 30_000])
def test_a_silent_ending_whose_pace_changed(end_ms):
    writes = [(at_ms(step), token(WORD)) for step in range(20)]
    record = recorded([*writes, (end_ms, token(None, "length") + usage(5, 200) + DONE)])
    assert_figures(record, (end_ms - 100) / 199, end_ms, True)


def test_two_words_in_one_chunk_are_not_taken_for_a_missing_token():
    thought = event({"choices": [{"delta": {"reasoning": "Hm"}}]})
    ending = token(None, "length") + usage(5, 3) + DONE
    assert_figures(
        recorded([(100, thought), (120, token("Hot tea")), (140, ending)]), 10, 120, False
    )


def test_a_long_queue_is_not_taken_for_silent_tokens():
    writes = [(9000 + 20 * step, token("if x: y()")) for step in range(50)]
    record = recorded([*writes, (9980, token(None, "stop") + usage(5, 150) + DONE)])
    assert_figures(record, 980 / 149, 9980, False)


@pytest.mark.parametrize("late_ms", [0, 9000])
def test_hidden_reasoning_is_not_missing(late_ms):
    writes = [(at_ms(step), token(WORD)) for step in range(450, 550)]
    told = usage(5, 550, completion_tokens_details={"reasoning_tokens": 450})
    record = recorded([*writes, (at_ms(549) + late_ms, token(None, "stop") + told + DONE)])
    assert_figures(record, 20, at_ms(549), False)


def test_streamed_reasoning_and_then_only_silent_tokens():
    thought = event({"choices": [{"delta": {"reasoning": WORD}}]})
    told = usage(5, 220, completion_tokens_details={"reasoning_tokens": 100})
    writes = [(at_ms(step), thought) for step in range(100)]
    record = recorded([*writes, (at_ms(219), token(None, "length") + told + DONE)])
    assert_figures(record, 20, at_ms(219), True)


@pytest.mark.parametrize(("shown", "silent_ending"), [(range(20), True), (range(180, 200), False)])
def test_running_usage_says_where_the_tokens_were(shown, silent_ending):
    def counted(step, text, finish=None):
        choices = [{"delta": {"content": text}, "finish_reason": finish}]
        return at_ms(step), event({"choices": choices, "usage": {"completion_tokens": step + 1}})

    record = recorded([*(counted(n, " a long text") for n in shown), counted(199, None, "length")])
    assert_figures(record, 20, at_ms(199), silent_ending)
    assert sum(record.chunk_tokens) == 200


@pytest.mark.parametrize(
    ("asked", "e2e_ms"), [(200, at_ms(199)), (None, at_ms(199)), (20, at_ms(19))]
)
def test_with_no_usage_a_late_finish_ends_the_answer_unless_it_was_complete(asked, e2e_ms):
    writes = [(at_ms(step), token(WORD)) for step in range(20)]
    record = recorded([*writes, (at_ms(199), token(None, "length")), (9000, DONE)], asked)
    assert_figures(record, 20, e2e_ms, asked != 20)
    assert rows_of([record])[0].max_itl[0] == pytest.approx(max(20, e2e_ms - 480), abs=0.001)


@pytest.mark.parametrize("usage_for_each", [False, True])
def test_each_choice_has_its_own_ending(usage_for_each):
    writes = [(at_ms(step), token(WORD)) for step in range(300)]
    writes += [(at_ms(step), token(WORD, index=1)) for step in range(20)]
    first, last = (usage(5, 200), usage(5, 300)) if usage_for_each else ("", usage(5, 500))
    writes += [
        (at_ms(199), token(None, "stop", 1) + first),
        (at_ms(299), token(None, "stop") + last),
    ]
    record = recorded(writes, n=2)
    assert_figures(record, 20, at_ms(299), True)
    assert list(rows_of([record])[1].tpot) == pytest.approx([20, 20], rel=0.001)


@pytest.mark.parametrize("shown", [range(20), range(180, 200), [*range(10), *range(190, 200)]])
def test_silent_tokens_count_when_they_were_made(shown):
    run = analysis_of([played(chat, shown)], stop_ns=START_NS + ns(2090))
    assert run.requests.total(lambda r: r.window_tokens) == pytest.approx(100, abs=3)
    assert run.digest.token_bins.sum() == pytest.approx(200)
    assert run.digest.token_bins[1:-1] == pytest.approx(np.full(15, 12.5), abs=1.01)


def test_the_wait_for_a_silent_ending_is_a_gap():
    record, counters = played(chat, range(20)), Counters()
    counters.judge(record, {"max_itl_ms": 1000})
    summary = judged([record], "slo.max_itl_ms=1000")
    assert (summary.slo.misses, counters.missed) == ({"max_itl_ms": 1}, 1)
    assert summary.latency_ms.itl.p50 == pytest.approx(20, abs=0.002)


def test_a_finish_event_that_we_read_late_is_in_doubt():
    rows = rows_of([played(chat, range(20), unread_ms=15)])[0]
    assert rows.e2e_slack[0] == 15


CODE = ["x[i]", "=y+", "1;\n", "a(b", "):\n"] * 3


def of_texts(texts, tokens, first_ms=100, wait_ms=0):
    writes = [(first_ms + 20 * step, token(text)) for step, text in enumerate(texts)]
    ending = token(None, "length") + usage(5, tokens) + DONE
    return recorded([*writes, (writes[-1][0] + wait_ms, ending)])


@pytest.mark.parametrize(
    "texts",
    [
        [" information", " development", " environment", " government"] * 5,
        [" " * 16, "return", " response", "(self", ")\n"] * 4,
        [f" w{n}" for n in range(20)],
        ["今天", "天气", "很", "好"] * 5,
    ],
)
def test_a_silent_ending_is_seen_whatever_the_size_of_the_tokens(texts):
    assert_figures(of_texts(texts, 40, wait_ms=400), 20, at_ms(39), True)


@pytest.mark.parametrize(("first_ms", "wait_ms"), [(3000, 0), (100, 600)])
@pytest.mark.parametrize("texts", [CODE, ["1,2"] * 15, ['{"a":', "[1,", "2]}"] * 5])
def test_dense_chunks_have_no_token_missing(texts, first_ms, wait_ms):
    assert_figures(of_texts(texts, 45, first_ms, wait_ms), 280 / 44, first_ms + 280, False)


def test_characters_that_take_several_tokens_are_not_charged_to_a_slow_prefill():
    assert_figures(of_texts("你好世界今天天气很好", 27, first_ms=3000), 180 / 26, 3180, False)


def test_a_pause_that_explains_the_missing_tokens_leaves_a_late_finish_out():
    record = played(llamacpp, [*range(10), *range(30, 40)], steps=40, late_ms=500)
    assert_figures(record, 20, at_ms(39), False)


@pytest.mark.parametrize(
    ("counts", "total"),
    [
        ([None, 40], 40),  # the total, once
        ([40, 40], 40),  # the total, beside each choice
        ([20, 20], 40),  # each choice's own
        ([20, 12], 32),
    ],
)
def test_usage_beside_the_finish_of_one_of_several_choices(counts, total):
    writes = [(at_ms(n), token(WORD * 2, index=index)) for n in range(6) for index in (0, 1)]
    for index, count in enumerate(counts):
        told = count and {"prompt_tokens": 5, "completion_tokens": count}
        choices = [{"index": index, "delta": {}, "finish_reason": "length"}]
        writes.append((at_ms(6), event({"choices": choices, "usage": told})))
    record = recorded([*writes, (at_ms(6), DONE)], asked=20, n=2)
    assert (record.output_tokens, record.token_count_source) == (total, "server")
