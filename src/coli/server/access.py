"""Who may use the server: its key, and the checks that keep other sites' pages out."""

import hashlib
import hmac
import ipaddress
import re
import socket
from dataclasses import dataclass

from starlette.datastructures import Headers

from coli.dialects.ask import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{1,5})?")
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


@dataclass(frozen=True)
class Access:
    key: str | None = None
    hosts: tuple[str, ...] = ()  # further names of this server; * is any
    origins: tuple[str, ...] = ()  # of other sites whose pages may call it; * is any

    def check_site(self, headers: Headers) -> None:
        """A page elsewhere shows in Origin, or in Host if its name has been pointed at this machine."""
        host = headers.get("host", "localhost").lower()
        if not self._is_own(host):
            remedy = "Use the server's address, or start it with --allow-host NAME."
            raise ApiError(f"The server doesn't answer to the name {host!r:.80}. {remedy}", status=403)
        origin = headers.get("origin")
        if origin is not None and not (
            origin.lower().partition("://")[2] == host or {origin, "*"} & {*self.origins}
        ):
            remedy = "To let it, start the server with --cors ORIGIN."
            raise ApiError(f"A page of {origin!r:.80} may not use this server. {remedy}", status=403)

    def _is_own(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host)):
            return False
        name, own = match[1] or match[2], socket.gethostname().lower()
        known = (*_LOCAL_NAMES, own, f"{own}.local", *map(str.lower, self.hosts))
        return name in known or "*" in known or name.endswith(".localhost") or _is_address(name)

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else "")
        wanted = _digest(self.key.encode())
        matches = [hmac.compare_digest(_digest(key.encode("latin-1")), wanted) for key in offered]
        if not any(matches):
            remedy = "Send the server's --api-key as a bearer token, or as x-api-key."
            raise ApiError(f"The API key is missing or wrong. {remedy}", status=401, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """So that the time of a comparison doesn't tell the key's length."""
    return hashlib.sha256(key).digest()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
