"""Tells a key that had expired from a server that now and then refuses a good one.

Only the first is our fault, and excused. A key had not expired if the server took it for a later
request. So a refused request's record waits until that happens, or until a newer key is taken.
"""

from collections import defaultdict

from workers.model.record import Record

_MOST_HELD = 10_000  # for one target


class StaleKeys:
    def __init__(self) -> None:
        self._held = defaultdict[int, list[tuple[int, Record]]](list)

    def settled(self, target: int, key: int, record: Record) -> list[Record]:
        """The earlier records that this one settles. It keeps this one, if that has `stale_key`.

        A target's keys are numbered in order.
        """
        held = self._held[target]
        if record.stale_key:
            held.append((key, record))
            return [each for _, each in self._held.pop(target)] if len(held) > _MOST_HELD else []
        if not (held and record.status == "ok"):
            return []
        found, self._held[target] = list[Record](), []
        for its_key, refused in held:
            if its_key == key and (refused.sent_ns or 0) < (record.sent_ns or 0):
                refused.stale_key = False
            if its_key < key or not refused.stale_key:
                found.append(refused)
            else:
                self._held[target].append((its_key, refused))
        return found

    def rest(self) -> list[Record]:
        found = [record for held in self._held.values() for _, record in held]
        self._held.clear()
        return found
