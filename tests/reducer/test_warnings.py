from tests.support.folders import codes, judged, ns, record


def test_answers_that_end_at_their_finish_event_are_mentioned():
    silent = record([10, 20, 30], end_ms=500, output_tokens=50)
    silent.last_token_ns += ns(470)
    (finding,) = judged([silent, record([10, 20, 30])]).findings
    assert (finding.code, "of 1 answer came" in finding.message) == ("silent_endings", True)
    assert codes(judged([record([10, 20, 30], end_ms=500)])) == set()
