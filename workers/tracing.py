"""W3C trace ids. They follow from a request's id, so the driver can work them out again."""

from hashlib import blake2b


def trace_ids(request_id: str, sampled_share: float = 1) -> tuple[str, str] | None:
    """A sampled request's trace id and span id."""
    digest = blake2b(request_id.encode(), digest_size=28).digest()
    if int.from_bytes(digest[24:]) >= sampled_share * 2**32:
        return None
    return digest[:16].hex(), digest[16:24].hex()
