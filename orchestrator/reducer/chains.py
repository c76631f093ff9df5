"""Whole sessions: how long each took, and what part of a chain's time each of its steps had."""

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask, distribution
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import ChainFigures, ChainStep
from workers.model.start import JOINED


class WholeSessions:
    """What became of each session, in a few bytes. Each method gives that of each row's session."""

    def __init__(self, run: Analysis) -> None:
        self._until_s = None if run.manifest.stop_ns is None else run.window_s[1]
        size = int(run.requests.most(lambda r: r.conversation[r.conversation < JOINED])) + 2
        self._took_ms, self._lag_ms = np.full(size, np.nan, np.float32), np.zeros(size, np.float32)
        self._spoiled, self._excused, self._unfinished = np.zeros((3, size), bool)
        for rows in run.requests:
            places = self._places(rows)
            alone = (rows.session_steps == 1) & rows.where("status", "ok")
            np.fmax.at(self._took_ms, places, np.where(alone, rows.waited, rows.session))
            # In a closed loop nobody waited for a session's first send.
            waited_for = (rows.turn > 1) | (not rows.closed_loop)
            np.add.at(self._lag_ms, places, or_zero(rows.own_lag) * waited_for)
            self._spoiled[places[~rows.right]] = True
            self._unfinished[places[rows.where("status", "unfinished")]] = True
            self._excused[places[rows.excused]] = True
        for rows in run.requests if run.manifest.closed_loop else ():
            first = (rows.turn == 1) & (rows.session_steps > 1)
            self._took_ms[self._places(rows)[first]] -= or_zero(rows.own_lag[first])
        self._excused[-1] = True

    def _places(self, rows: Rows) -> Ints:
        """Those under way at the start have no beginning, and share the last place."""
        return np.asarray(rows.conversation.clip(0, len(self._took_ms) - 1))

    def took_ms(self, rows: Rows) -> Floats:
        """NaN unless every step ended well."""
        return self._took_ms[self._places(rows)].astype(float)

    def is_spoiled(self, rows: Rows) -> Mask:
        """Some step failed, did not finish, or gave no right answer."""
        return np.asarray(self._spoiled[self._places(rows)])

    def is_unfinished(self, rows: Rows) -> Mask:
        return np.asarray(self._unfinished[self._places(rows)])

    def judged(self, rows: Rows, limit_ms: float) -> Mask:
        """The first row of each session that counts toward a limit.

        A timed run cuts off any session but a chain, and the slow ones most often. So only those count
        that began a whole limit before its end: if one of them was cut off, it had missed.
        """
        opens = rows.measured & (rows.turn == 1) & ~self._excused[self._places(rows)]
        known = self.is_spoiled(rows) | ~np.isnan(self.took_ms(rows))
        if self._until_s is None:
            return np.asarray(opens & known)
        in_time = rows.due_s + limit_ms / 1000 <= self._until_s
        return np.asarray(opens & np.where(rows.in_chain, known, in_time))

    def ratios(self, rows: Rows, limit_ms: float, *, without_our_delay: bool = False) -> Floats:
        took_ms = self.took_ms(rows) - self._lag_ms[self._places(rows)] * without_our_delay
        return np.where(self.is_spoiled(rows) | np.isnan(took_ms), np.inf, took_ms / limit_ms)


def chains_of(run: Analysis, sessions: WholeSessions | None) -> dict[str, ChainFigures]:
    limits = {goal.name: goal.limits.get("session_ms", np.inf) for goal in run.goals}
    return {
        name: _chain(run, sessions, name, chain.steps, limits.get(name, np.inf))
        for name, chain in run.scenario.dataset.chains.items()
        if sessions
    }


def _chain(
    run: Analysis, sessions: WholeSessions, name: str, steps: list[str], limit_ms: float
) -> ChainFigures:
    requests = run.requests

    def own(rows: Rows) -> Mask:
        return rows.measured & rows.where("chain", name)

    def finished(rows: Rows) -> Mask:
        return np.asarray(own(rows) & ~np.isnan(sessions.took_ms(rows)))

    def share(step: str, over_ms: float) -> float | None:
        """A session that never ended counts with the time that it had taken so far."""

        def slow(rows: Rows) -> Mask:
            hung = sessions.is_unfinished(rows) & (over_ms < np.inf)
            return np.asarray(own(rows) & ((sessions.took_ms(rows) > over_ms) | hung))

        whole_ms = requests.total(lambda r: r.waited[slow(r)])
        own_ms = requests.total(lambda r: r.waited[slow(r) & r.of_tenant(step)])
        return round(own_ms / whole_ms, 4) if whole_ms else None

    def of_step(step: str) -> ChainStep:
        took = requests.samples(lambda r: r.waited[finished(r) & r.of_tenant(step)])
        failed = requests.count(lambda r: own(r) & r.of_tenant(step) & r.failed)
        hung = requests.count(
            lambda r: own(r) & r.of_tenant(step) & r.where("status", "unfinished")
        )
        return ChainStep(
            distribution(took), share(step, -np.inf), share(step, limit_ms), failed, hung
        )

    took = requests.samples(lambda r: sessions.took_ms(r)[finished(r) & (r.turn == 1)])
    between = requests.samples(lambda r: r.own_lag[own(r) & (r.turn > 1)])
    started = requests.count(lambda r: own(r) & (r.turn == 1))
    return ChainFigures(
        started=started,
        started_per_s=run.per_s(started),
        finished=len(took),
        failed=requests.count(lambda r: own(r) & r.failed),
        duration_ms=distribution(took),
        between_steps_ms=distribution(between),
        steps={step: of_step(step) for step in steps},
    )
