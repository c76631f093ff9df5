"""Tells from an HTTP error whether the server refused our key, or the request itself.

Neither says anything about load. A status alone does not settle it: gateways also answer 403 for a
spent quota or a blocked prompt, and Gemini answers 400 for a bad key.
"""

import re

_BAD = r"(expired|invalid|incorrect|revoked|not valid)"
_CREDENTIAL = r"(api.?key|credential|(access|security|bearer|auth\w*).?token)"
_BAD_KEY = re.compile(rf"(?i){_BAD}.?{_CREDENTIAL}|{_CREDENTIAL}[\w ]{{0,40}}?{_BAD}")
_LOAD = re.compile(
    r"(?i)quota|rate.?limit|throttl|too many (concurrent|req)|overload|busy|capacity"
)
_SPENT_OR_BLOCKED = re.compile(
    r"(?i)limit|exceed|exhaust|budget|billing|credit|balance|"
    r"content(?!.type)|filter|flagged|moderat|safety|guardrail|violat|block|firewall"
)


def refuses_key(http_status: int | None, error: str | None) -> bool:
    if http_status not in (400, 403):
        return http_status == 401
    if _BAD_KEY.search(error := error or ""):
        return True
    return http_status == 403 and not (_LOAD.search(error) or _SPENT_OR_BLOCKED.search(error))


def rejects_request(http_status: int | None, error: str) -> bool:
    other_cause = _LOAD.search(error) or refuses_key(http_status, error)
    return http_status in (400, 404, 413, 422) and not other_cause
