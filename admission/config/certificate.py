"""The certificate that the proxy serves HTTPS with."""

import ssl
from typing import Any

from admission.config.settings import Settings, flag_of
from admission.core.errors import BadSetting


def load_certificate(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    # OpenSSL's own error does not say which of the two it could not read.
    for name in "ssl_certfile", "ssl_keyfile":
        try:
            if path := getattr(settings, name):
                path.open().close()
        except OSError as error:
            raise BadSetting(f"{flag_of(name)}: cannot read {path}: {error.strerror}") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would ask the terminal for one.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError:
        raise BadSetting(
            "--ssl-certfile and --ssl-keyfile: cannot load them: "
            "they must be a matching pair in PEM form, with no password"
        ) from None
    return context


class Tls:
    """A certificate that can be replaced while the proxy listens."""

    def __init__(self, first: ssl.SSLContext) -> None:
        self.listening = self.current = first
        first.sni_callback = self._use_current

    def _use_current(self, connection: Any, name: str | None, context: Any) -> None:
        """OpenSSL calls this in every handshake, whether or not the client names a host."""
        connection.context = self.current
