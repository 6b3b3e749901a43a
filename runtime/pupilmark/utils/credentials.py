"""Keep camera credentials out of messages and records."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

_MASK = "***"
_URL_START = re.compile(r"[a-z][a-z0-9+.-]+:/+", re.IGNORECASE)
_SECRET_KEY = r"[\w-]*(?:pas|pw|secret|token|key|auth|user|login|cred|header)[\w-]*"
_SECRET_PROPERTY = re.compile(rf"""(?i)\b({_SECRET_KEY}\s*=\s*)(?:"[^"]*"?|'[^']*'?|(?:\\.|\S)*)""")
_URL_WITHOUT_SCHEME = re.compile(rf"(?is)[^\s]*:.*@|[^\s]*\?.*=|[^\s]*[/&;]{_SECRET_KEY}=")
_URL_IN_TEXT = re.compile(r"""(?i)(?<=")\w+://[^"]*|(?<=')\w+://[^']*|\b\w+://(?:[^!]*@)?\S*""")
# Vendors name their login parameters freely, so only the numbers that select a stream are known to be public.
_PUBLIC_PARAMETER = re.compile(r"(?i)(?:channel|subtype|stream|camera|profile)=\d{1,3}")
_TOKEN_SEGMENT = re.compile(r"(?<=/)[A-Za-z0-9]{16,}(?=/|$)")


def redact_credentials(text: str) -> str:
    """Mask the credentials in `text`: a URL with or without its scheme, a GStreamer pipeline or a message."""
    if not text.lower().startswith("gst:") and (_URL_START.match(text) or _URL_WITHOUT_SCHEME.match(text)):
        return _redact_url(text)
    return _SECRET_PROPERTY.sub(rf"\1{_MASK}", _URL_IN_TEXT.sub(lambda url: _redact_url(url[0]), text))


def redact_arguments(message: str, arguments: Iterable[str]) -> str:
    """Mask the credentials of each command-line argument that `message` quotes, as typed or as a path."""
    for argument in arguments:
        value = argument.partition("=")[2] if argument.startswith("--") else argument
        if (redacted := redact_credentials(value)) != value and not os.path.lexists(value):
            for quoted in (value, repr(value)[1:-1], str(PurePath(value))):
                message = message.replace(quoted, redacted)
    return message


def _redact_url(url: str) -> str:
    """`urllib.parse` cannot be used: users leave `/`, `?`, `#` and `@` in passwords unescaped."""
    scheme = match[0] if (match := _URL_START.match(url)) else ""
    user_info, at_sign, address = url[len(scheme) :].rpartition("@")
    if "=" in user_info or "?" in user_info:  # the `@` may be inside a parameter's value, so any part may be secret
        return scheme + _MASK
    # Parameters start at `?`, `;` or `#`, or at a path segment that holds `=`.
    separator = re.search(r"[?;#&]|/(?=[^/?;#]*=)|$", address)
    assert separator
    location, parameters = address[: separator.start()], address[separator.end() :]
    location = re.sub(r"(?<=:)(?!\d{1,5}(?:/|$))(?![0-9a-fA-F:]*\]).+", _MASK, location)  # USER:PASSWORD without `@`
    redacted_parameters = [
        parameter if _PUBLIC_PARAMETER.fullmatch(parameter) else _MASK
        for parameter in parameters.split("&")
        if parameter
    ]
    redacted = _TOKEN_SEGMENT.sub(_MASK, location) + separator[0] + "&".join(dict.fromkeys(redacted_parameters))
    return scheme + (f"{_MASK}@" if at_sign else "") + redacted
