"""Check the client's key, and tell which client it is."""

import hashlib
from typing import NamedTuple

from multidict import CIMultiDictProxy

from admission.config.settings import Cap, Settings
from admission.core.errors import Code, Refusal

KEY_HEADERS = ("Authorization", "X-Api-Key")


class Sender(NamedTuple):
    """The client that sent a request."""

    # Both are None unless the key is a named client's.
    name: str | None = None
    cap: Cap | None = None
    may_manage: bool = True
    # It has sent one of the proxy's keys.
    has_key: bool = False

    def check_may_manage(self) -> None:
        """Raise unless this client may change the server."""
        if not self.may_manage:
            raise Refusal(
                Code.ADMIN_REQUIRED,
                "This route changes the server, and this client may only use it. To allow that, "
                "put `admin = true` in the client's table in the proxy's config file.",
            )


class Keys:
    """The keys that the proxy accepts."""

    def __init__(self, settings: Settings) -> None:
        # They are found by digest, so the time that takes tells nothing of any key.
        self._senders = {
            _digest(key.get_secret_value()): Sender(has_key=True) for key in settings.api_key
        }
        for name, client in settings.clients.items():
            sender = Sender(name, client.cap, may_manage=client.admin, has_key=True)
            self._senders[_digest(client.key.get_secret_value())] = sender

    def find_sender(self, headers: CIMultiDictProxy[str]) -> Sender | None:
        """Give the client whose key the request has, if it has any."""
        keys = [headers.get("X-Api-Key", "")]
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            keys.insert(0, token)
        for key in keys:
            sender = self._senders.get(_digest(key.strip()))
            if sender is not None:
                return sender
        return None

    def sender_of(self, headers: CIMultiDictProxy[str]) -> Sender:
        """Give the client whose key the request has, or raise."""
        sender = self.find_sender(headers)
        if sender is None:
            message = "Send the proxy's key as `Authorization: Bearer KEY` or as `x-api-key`."
            raise Refusal(Code.UNAUTHORIZED, message)
        return sender


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
