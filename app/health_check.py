"""The images' health check: exits with 0 if this machine's server answers /health with 200.

It goes through no proxy. It cannot know whether the server's flags turned TLS on, so it tries
plain HTTP first, which a TLS port drops without a line in the log.
"""

import os
import ssl
import sys
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection

_HOST = "127.0.0.1"


def health_status(port: int) -> int:
    try:
        return _ask(HTTPConnection(_HOST, port))
    except (ConnectionResetError, HTTPException):
        # The certificate is for the server's public name, and nothing secret is sent.
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        return _ask(HTTPSConnection(_HOST, port, context=unverified))


def _ask(connection: HTTPConnection) -> int:
    connection.request("GET", "/health")
    return connection.getresponse().status


def main() -> None:
    # A link or a service that is named hotslot sets it to a URL, which the server skips.
    port = os.environ.get("HOTSLOT_PORT", "").strip()
    try:
        status = health_status(int(port) if port.isdecimal() else 8000)
    except (OSError, HTTPException) as error:
        sys.exit(f"/health does not answer: {error}")
    if status != HTTPStatus.OK:
        sys.exit(f"/health answers {status}")


if __name__ == "__main__":
    main()
