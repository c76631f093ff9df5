"""Turns a session's step into a request, and the ended request into a record.

What a request says does not depend on when it is due, so it can be prepared long before that is known.
"""

from msgspec import Struct

from workers.client.answers import is_checked, is_cut_off_blank, said_in, to_check
from workers.client.canaries import canary_query, judge_answer
from workers.client.recorder import Recorder
from workers.client.request import Request
from workers.client.session_progress import Due, History, SessionProgress
from workers.client.timers import Timers
from workers.client.window import Window
from workers.dialects import DIALECTS, planned_length, request_body
from workers.dialects.query import Query
from workers.model import canary
from workers.model.assignment import Assignment, Sender, stage_at
from workers.model.record import Record, trace_ids
from workers.model.session import Step
from workers.model.start import JOINED
from workers.model.target import Json, Target
from workers.transport.pool import Pool


class _Route(Struct, frozen=True):
    """Where one dataset's requests go."""

    dataset: int
    sender: Sender
    target: Target
    target_number: int
    pools: list[Pool]  # one for each endpoint; datasets with one target share theirs
    limits_ms: dict[str, float] | None


class PreparedStep(Struct):
    progress: SessionProgress
    place: int
    step: Step
    route: _Route
    pool: Pool
    messages: list[Json]
    known_tokens: int  # of its history
    query: Query
    code: str | None  # of a canary
    key: tuple[int, int] | None  # see `Recorder.add`
    record: Record
    request: Request
    message: bytes
    offset_ns: int = 0  # from our clock to the driver's, when it started


class Steps:
    """Call `prepare`, then `start`, then run the request, and then call `finish`."""

    def __init__(self, assignment: Assignment, timers: Timers, recorder: Recorder) -> None:
        self._assignment, self._timers, self._recorder = assignment, timers, recorder
        self._counters = timers.counters
        self._routes: list[_Route] = []
        targets = [sender.target or assignment.target for sender in assignment.senders]
        for dataset, (sender, target) in enumerate(zip(assignment.senders, targets, strict=True)):
            first = targets.index(target)
            new = (Pool(endpoint, target, timers.transport) for endpoint in target.endpoints)
            pools = list(new) if first == dataset else self._routes[first].pools
            limits_ms = assignment.limits_ms if sender.limits_ms is None else sender.limits_ms
            self._routes.append(_Route(dataset, sender, target, first, pools, limits_ms))

    def renew(self, keys: dict[str, str]) -> None:
        for route in self._routes:
            for pool in route.pools:
                pool.renew(keys)

    def prepare(
        self, progress: SessionProgress, place: int, history: History, *, awaited: bool
    ) -> PreparedStep:
        assignment, session = self._assignment, progress.session
        step, index = session.steps[place], session.first_index + place
        route = self._routes[session.dataset_of(step)]
        sender, target = route.sender, route.target
        pool, dialect = route.pools[session.endpoint % len(route.pools)], DIALECTS[target.api]

        messages = [*history[0], *step.messages(sender)]
        if progress.texts:
            messages = progress.texts.asking(sender, target, messages)
        sent = [*messages, {"role": "assistant", "content": ""}] if step.opens_answer else messages
        query = Query(step.model or sender.model, sent, step.output_tokens)
        if code := canary.code_of(assignment.run_id, index) if step.canary else None:
            query = canary_query(query, code, step.cap)
        body = request_body(query, target, step.body)

        record = Record(f"{assignment.run_id}-{index}", index, assignment.client, True, 0, 0)
        record.conversation, record.turn = session.number, session.skipped + place + 1
        record.dataset, record.chain, record.url = sender.name, sender.chain, pool.label
        record.session_steps = session.length or None
        record.source_row, record.source_id = step.source_row, step.source_id
        record.inputs = dialect.inputs(body) if dialect.inputs else None
        if dialect.generates:
            record.planned_output_tokens = planned_length(query, target, step.body)
        if step.continues is None and not step.canary and sender.prompt is None:
            record.planned_input_tokens = step.input_tokens

        hang_up = (assignment.cancel_after_s, assignment.cancel_after_chunks) if step.cancel else ()
        if step.hang_up and not step.canary:
            hang_up = step.hang_up.limits(stream=target.stream)
        return PreparedStep(
            progress,
            place,
            step,
            route,
            pool,
            messages,
            history[1],
            query,
            code,
            (route.target_number, pool.renewals) if target.renews_key else None,
            record,
            Request(target, self._timers, *hang_up, awaited=awaited),
            pool.message(self._own_headers(record, target), dialect.encode(body)),
        )

    def _own_headers(self, record: Record, target: Target) -> str:
        assignment, headers = self._assignment, f"X-Request-Id: {record.request_id}\r\n"
        for name in target.session_headers:
            headers += f"{name}: {assignment.run_id}-s{record.conversation}\r\n"
        if assignment.trace_share and (ids := trace_ids(record.request_id, assignment.trace_share)):
            record.trace_id = ids[0]
            headers += f"traceparent: 00-{ids[0]}-{ids[1]}-01\r\n"
        return headers

    def start(
        self, prepared: PreparedStep, due_ns: int, ready_ns: int, window: Window, offset_ns: int
    ) -> None:
        record, request, session = prepared.record, prepared.request, prepared.progress.session
        record.due_ns, record.ready_ns, prepared.offset_ns = due_ns, ready_ns, offset_ns
        with_session = (prepared.place == 0 or session.is_chain) and session.number < JOINED
        if prepared.progress.measured and (with_session or window.holds(due_ns)):
            record.warmup, window.open[request] = False, due_ns
        lag_ns = self._timers.now_ns() + offset_ns - ready_ns
        request.offered_ns = due_ns + lag_ns if lag_ns > 0 else due_ns
        self._counters.count_started()

    def finish(self, prepared: PreparedStep, window: Window) -> list[Due]:
        """Record it, whatever its end. Returns the steps that now fall due."""
        record, request, step = prepared.record, prepared.request, prepared.step
        assignment, reply, known_tokens = (
            self._assignment,
            request.decoder.reply,
            prepared.known_tokens,
        )
        window.closed(request)
        if not request.started_ns:  # the run was halted before it left
            self._counters.count_started(-1)
            return []
        chunks = len(reply.chunk_ns)
        self._recorder.complete(record, request, prepared.query, prepared.offset_ns)
        if assignment.stages:
            due_s = (record.due_ns - window.start_ns) / 1e9
            record.stage = stage_at(assignment.stages, due_s).number
        if assignment.canaries:
            record.canary = judge_answer(assignment.run_id, prepared.code, request)
        if known_tokens and step.generated and not reply.input_tokens:
            # The plan knows its length better than an estimate from its text does.
            record.input_tokens = record.input_tokens and known_tokens + (step.input_tokens or 0)
        record.ideal_cached_tokens = _ideal_cached(record, step, known_tokens)
        following = prepared.progress.ended(prepared.place, record)
        self._recorder.add(record, _for_checks(prepared) if window.start_ns else None, prepared.key)
        self._counters.ended += not request.handed_on
        self._counters.count_outcome(
            record, request.decoder, chunks, request.offered_ns, prepared.route.limits_ms
        )
        if len(prepared.progress.session.steps) > 1:
            self._pass_on(prepared, followed=bool(following))
        return following

    def _pass_on(self, prepared: PreparedStep, *, followed: bool) -> None:
        """Keep what the session's later steps need of this one."""
        progress, step, record = prepared.progress, prepared.step, prepared.record
        reply = prepared.request.decoder.reply
        if progress.texts and followed:
            progress.texts.note(prepared.route.sender, prepared.query, reply)
        if prepared.request.status in ("ok", "cancelled") and progress.is_continued(prepared.place):
            answer = step.answer or {"role": "assistant", "content": said_in(reply)}
            if self._assignment.canaries and not step.answer:  # or a later one could repeat a code
                answer["content"] = canary.CODE.sub("CODE", answer["content"])
            live = (
                0 if step.answer else (record.output_tokens or 0) - (record.reasoning_tokens or 0)
            )
            planned = prepared.known_tokens + (step.input_tokens or 0) if step.hang_up else 0
            tokens = (record.input_tokens or planned) + live // prepared.route.target.n
            progress.keep_history(prepared.place, [*prepared.messages, answer], tokens)


def _for_checks(prepared: PreparedStep) -> tuple[int, bytes] | None:
    """Its dataset and what it said, if its answer is to be checked."""
    record, step, route = prepared.record, prepared.step, prepared.route
    if not is_checked(step, route.sender, route.target):
        return None
    if is_cut_off_blank(record, step, route.target):
        record.check = "cut_off"
    elif record.answer == "real":
        session, reply = prepared.progress.session, prepared.request.decoder.reply
        return route.dataset, to_check(
            session, prepared.place, route.sender, route.target, prepared.query, reply, record
        )
    return None


def _ideal_cached(record: Record, step: Step, known_tokens: int) -> int | None:
    if step.continues is not None:
        own = round((step.shared or 0) * (step.input_tokens or 0))  # as when it is asked again
        return min(known_tokens + own, record.input_tokens or 0)
    tokens = record.planned_input_tokens or record.input_tokens
    return None if step.shared is None or not tokens else round(step.shared * tokens)
