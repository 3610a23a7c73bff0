"""The server's certificate."""

import ssl
from pathlib import Path

from app.config.settings import Settings
from llm.errors import LoadError


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile:
            raise LoadError("ssl-keyfile needs ssl-certfile")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    _load(context, settings.ssl_certfile, settings.ssl_keyfile)
    return context


def renew(context: ssl.SSLContext | None, settings: Settings) -> None:
    """Tried on a spare first, since a failed load leaves a context half changed."""
    if context and tls_context(settings) and settings.ssl_certfile:
        _load(context, settings.ssl_certfile, settings.ssl_keyfile)


def _load(context: ssl.SSLContext, certificate: str, key: str | None) -> None:
    files = [certificate, key] if key else [certificate]
    try:
        for name in files:
            Path(name).open("rb").close()  # OpenSSL would not say which is missing.
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise LoadError(
            f"cannot use {' and '.join(files)} for TLS: give a PEM certificate, and its own key "
            "without a password"
        ) from error
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from error
