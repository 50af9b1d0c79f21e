"""TLS for the listener, with a certificate that can be replaced while it listens."""

import ssl
from typing import Any


class Tls:
    def __init__(self, first: ssl.SSLContext) -> None:
        self.listening = self.current = first
        first.sni_callback = self._use_current

    def _use_current(self, connection: Any, name: str | None, context: Any) -> None:
        """OpenSSL calls this in every handshake, whether or not the client names a host."""
        connection.context = self.current
