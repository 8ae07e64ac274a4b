"""Access control: the server's address, its API key, and rejecting requests from web pages."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from hmac import compare_digest
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from aurora.common.errors import InputError
from geneval2.judges.remote.connection import API_KEY_VARIABLE, read_api_key
from geneval2.serving.validation import HttpError


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address. No name is resolved, since its owner could point it anywhere."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class AccessPolicy:
    host: str
    api_key: str = field(repr=False)  # Empty if no key is required.

    def validate_request(self, method: str, headers: Mapping[str, str]) -> None:
        """Raise HttpError unless this request may be served. The header names must be lowercase."""
        if self.api_key:
            if not compare_digest(headers.get("authorization", "").encode(), f"Bearer {self.api_key}".encode()):
                raise HttpError(HTTPStatus.UNAUTHORIZED, "Send the server's key, as Authorization: Bearer KEY.")
        elif is_loopback(self.host) and not is_loopback(_parse_host_name(headers.get("host", ""))):
            # DNS rebinding: a web page can point its own name at 127.0.0.1, but the browser then sends that name.
            raise HttpError(HTTPStatus.FORBIDDEN, "Address this server as 127.0.0.1 or localhost.")
        if "origin" in headers:
            raise HttpError(HTTPStatus.FORBIDDEN, "This server doesn't answer web pages.")
        # A web page can post a form or plain text to any site, but posting JSON needs a CORS preflight.
        content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and content_type != "application/json":
            raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send Content-Type: application/json.")


def _parse_host_name(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def build_access_policy(host: str, allow_no_key: bool) -> AccessPolicy:
    api_key = read_api_key(API_KEY_VARIABLE)
    if api_key and allow_no_key:
        raise InputError(f"{API_KEY_VARIABLE} is set, and --allow-no-key is given. Drop one of them.")
    if not (api_key or allow_no_key or is_loopback(host)):
        raise InputError(
            f"Other machines can reach --host {host}, so set {API_KEY_VARIABLE} to a secret key. "
            "For clients that can't send one, give --allow-no-key on a network that you trust."
        )
    return AccessPolicy("127.0.0.1" if host == "localhost" else host, api_key)


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind the port without listening, so that connections fail immediately until the judge has loaded."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio disables Nagle's algorithm only for a socket with an explicit protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"Can't listen on {host}, port {port}: {error}. Choose another --port or --host.") from error
    return listener
