"""The certificate that the proxy serves HTTPS with."""

import ssl
from typing import Any

from admission.config.settings import Settings, flag_of
from admission.core.errors import BadSetting

# OpenSSL's codes for not yet valid, and for expired.
_OUT_OF_DATE = (9, 10)


def load_certificate(settings: Settings) -> ssl.SSLContext | None:
    """Load the certificate and its key, if the settings name one."""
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


def check_dates(settings: Settings, context: ssl.SSLContext) -> None:
    """Raise if the certificate is out of date.

    The ssl module reads a certificate's dates only in a handshake, so one is made in memory.
    """
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    trusting.load_verify_locations(settings.ssl_certfile)
    to_server = ssl.MemoryBIO()
    to_client = ssl.MemoryBIO()
    client = trusting.wrap_bio(incoming=to_client, outgoing=to_server)
    server = context.wrap_bio(incoming=to_server, outgoing=to_client, server_side=True)
    for side in client, server, client:
        try:
            side.do_handshake()
        except ssl.SSLCertVerificationError as error:
            if error.verify_code in _OUT_OF_DATE:
                raise BadSetting(f"--ssl-certfile: the {error.verify_message}") from None
        except ssl.SSLError:
            pass  # it waits for the other side


class Tls:
    """A certificate that can be replaced while the proxy listens."""

    def __init__(self, first: ssl.SSLContext) -> None:
        self.listening = first
        self.current = first
        first.sni_callback = self._use_current

    def _use_current(self, connection: Any, name: str | None, context: Any) -> None:
        """OpenSSL calls this in every handshake, whether or not the client names a host."""
        connection.context = self.current
