"""The certificate that the proxy serves HTTPS with."""

import ssl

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
