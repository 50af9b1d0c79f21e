"""Check the client's key."""

import hashlib
import hmac

from multidict import CIMultiDictProxy

from admission.errors import Code, Refusal

KEY_HEADERS = ("Authorization", "X-Api-Key")


class KeyCheck:
    def __init__(self, key: str) -> None:
        self._digest = _digest(key)

    def __call__(self, headers: CIMultiDictProxy[str]) -> None:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""))
        matches = [hmac.compare_digest(_digest(key.strip()), self._digest) for key in offered]
        if not any(matches):
            message = "Send the proxy's key as `Authorization: Bearer KEY` or as `x-api-key`."
            raise Refusal(Code.UNAUTHORIZED, message)


def _digest(key: str) -> bytes:
    # Digests have one length, so the comparison does not give away the key's.
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
