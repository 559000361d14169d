"""Which key an endpoint gets, and how it is kept out of everything else."""

import json
import os
from ipaddress import ip_address
from urllib.parse import quote, urlsplit

from kernelwright.base.errors import BadInput
from kernelwright.judge.workers import KEY_VARIABLES

OWN_VARIABLE, SHARED_VARIABLE = KEY_VARIABLES
SHORTEST_SECRET = 6  # hiding a placeholder such as x or EMPTY would rewrite kernels


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_private(url: str) -> bool:
    return urlsplit(url).scheme == "https" or is_loopback(url)


def _spellings(key: str) -> set[str]:
    """As a server may echo it."""
    in_json = json.dumps(key)[1:-1]
    return {key, in_json, in_json.replace("/", "\\/"), quote(key, safe="")}


class Key:
    """The environment is read once, so that the keys can then be taken out of it."""

    def __init__(self, url: str) -> None:
        own, shared = (os.environ.get(name, "").strip() for name in KEY_VARIABLES)
        # The shared one is often set for other programs, with no thought of this endpoint.
        self.value = own or (shared if is_private(url) else "")
        variable = OWN_VARIABLE if own else SHARED_VARIABLE
        if not (self.value.isascii() and self.value.isprintable()):
            raise BadInput(f"{variable} holds a character that no key has")
        if self.value:
            self.advice = f"check the key in {variable}"
        else:
            withheld = f"{SHARED_VARIABLE} is not sent to another machine without https; "
            self.advice = withheld * bool(shared) + f"put its key in {OWN_VARIABLE}"
        secrets = (key for key in (own, shared) if len(key) >= SHORTEST_SECRET)
        spellings = {each for key in secrets for each in _spellings(_encodable(key))}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def cleaned(self, text: str) -> str:
        """Fit to send, show and store. Shorten a text only after this."""
        text = _encodable(text)
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text


def _encodable(text: str) -> str:
    """JSON and compilers' output can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
