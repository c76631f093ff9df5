"""Keys that expire: runs `target.api_key_command` on the driver, and again before its key is spent.

A command may return a cached key that is nearly spent, so it is run often. It is run sooner still if
the key says when it expires, or if an earlier one was refused at a younger age.
"""

import json
import math
import subprocess
from base64 import urlsafe_b64decode
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic, time

from orchestrator.console import one_line, waiting
from orchestrator.errors import InputError
from orchestrator.findings import Finding
from orchestrator.scenario.harmless import looks_like_key
from orchestrator.scenario.schema import TargetKeys
from orchestrator.scenario.secrets import masked_setting
from workers.model.target import MASK, redact
from workers.transport.fetch import in_thread

_LIMIT_S, _MOST_CHARS = 60, 16_384
_FRESH_S = 5  # a key that is older is not used to begin a run
_SOONEST_S = 0.5  # between runs of a command
_AFTER_FAILURE_S = 2
_DELIVERY_S = 2.5  # until no client's report can still tell of the key before


class Keys:
    def __init__(self) -> None:
        self._commands: dict[tuple[str, ...], _Command] = {}

    def key_for(self, keys: TargetKeys) -> str | None:
        if not keys.api_key_command:
            return None
        words = tuple(keys.api_key_command)
        command = self._commands.setdefault(words, _Command(words))
        command.refresh_s = keys.api_key_refresh
        key, command.in_use = command.fresh_key(), True
        return key

    def current(self) -> dict[str, str]:
        """The key that now stands for each that `key_for` gave."""
        return {old: each.key for each in self._commands.values() for old in each.given}

    def renew(self, *, refused: bool = False) -> bool:
        """Call it often; it never waits. Returns whether a new key has come."""
        return sum(each.renew(refused) for each in self._commands.values() if each.in_use) > 0

    @property
    def patience_s(self) -> float:
        """How long a refused key may take to be replaced."""
        return max((each.patience_s for each in self._commands.values() if each.in_use), default=0)

    def end_run(self) -> list[Finding]:
        failed = [each.failure for each in self._commands.values() if each.failure]
        for each in self._commands.values():
            each.failure, each.in_use = None, False
        return [Finding("key_command_failed", f"During the run, {told}") for told in failed]


class _Command:
    def __init__(self, words: tuple[str, ...]) -> None:
        self.key, self.given = "", set[str]()
        self.refresh_s, self.in_use = math.inf, False
        self.failure: str | None = None
        self._words = words
        self._running: Future[str] | None = None
        self._began_s = self._ended_s = self._changed_s = -math.inf
        self._due_s, self._life_s = 0.0, math.inf

    @property
    def patience_s(self) -> float:
        took_s = (monotonic() if self._running else self._ended_s) - self._began_s
        return _DELIVERY_S + 2 * took_s

    def fresh_key(self) -> str:
        if monotonic() > min(self._due_s, self._ended_s + _FRESH_S):
            self._began_s, self._running = monotonic(), None
            with waiting("Running target.api_key_command"):
                self._take(self._run())
        self.given.add(self.key)
        return self.key

    def renew(self, refused: bool) -> bool:
        now_s, before = monotonic(), self.key
        if refused and now_s > self._changed_s + _DELIVERY_S:
            self._life_s = min(self._life_s, now_s - self._changed_s)
            self._due_s = min(self._due_s, self._ended_s + _SOONEST_S)
        if self._running is None:
            if now_s >= self._due_s:
                self._began_s, self._running = now_s, in_thread(self._run)
        elif self._running.done():
            done, self._running = self._running, None
            try:
                self._take(done.result())
            except InputError as error:
                self.failure, self._ended_s = str(error), now_s
                self._due_s = now_s + min(_AFTER_FAILURE_S, self.refresh_s)
        return self.key != before

    def _take(self, key: str) -> None:
        self._ended_s = monotonic()
        if key != self.key:
            self.key, self._changed_s = key, self._ended_s
        early_s = max(_SOONEST_S, min(_left_s(key), self._life_s) / 3)
        self._due_s = self._began_s + min(self.refresh_s, early_s)

    def _run(self) -> str:
        told = f"target.api_key_command ({masked_setting('command', [self._words[0]])[0]})"
        try:
            done = subprocess.run(
                self._words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_LIMIT_S,
                encoding="utf-8-sig",
                errors="replace",
            )
        except subprocess.TimeoutExpired:
            raise InputError(
                f"{told} did not finish in {_LIMIT_S} s. Does it wait for a login?"
            ) from None
        except OSError as error:
            raise InputError(
                f"{told} cannot be run on the driver: {error.strerror}. No shell reads it, so give "
                "one word an item, like [gcloud, auth, print-access-token]."
            ) from None
        key = done.stdout.strip().removeprefix("Bearer ")
        if done.returncode:
            said = redact(
                done.stderr, [each for each in (self.key, *self.given, *key.split()) if each]
            )
            words = (MASK if looks_like_key(word) else word for word in said.split())
            ending = one_line(" ".join(words)[-400:], 400) or "no message"
            raise InputError(f"{told} exited with {done.returncode}: {ending}")
        if (
            not 0 < len(key) <= _MOST_CHARS
            or not key.isascii()
            or not key.isprintable()
            or set(key) & set(' "{')
        ):
            raise InputError(
                f"{told} printed {'more than' if key else 'no'} {'a ' * bool(key)}key. It must print "
                "the key alone; for az, add --query accessToken --output tsv."
            )
        return key


def _left_s(key: str) -> float:
    """Until it expires, if it is a JSON Web Token that says so."""
    with suppress(ValueError, LookupError, TypeError):
        return float(json.loads(urlsafe_b64decode(key.split(".")[1] + "=="))["exp"]) - time()
    return math.inf
