"""TLS for the listener, with a certificate that can be replaced while it listens."""

import ssl
from typing import Any

from admission.config.settings import Settings
from admission.errors import BadSetting


def load_certificate(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would ask the terminal for one.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        why = "they must be a matching pair in PEM form, with no password"
        why = why if isinstance(error, ssl.SSLError) else str(error.strerror)
        raise BadSetting(f"--ssl-certfile and --ssl-keyfile: cannot load them: {why}") from None
    return context


class Tls:
    def __init__(self, first: ssl.SSLContext) -> None:
        self.listening = self.current = first
        first.sni_callback = self._use_current

    def _use_current(self, connection: Any, name: str | None, context: Any) -> None:
        """OpenSSL calls this in every handshake, whether or not the client names a host."""
        connection.context = self.current
