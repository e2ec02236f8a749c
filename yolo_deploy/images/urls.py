"""Telling a URL from a path, and showing it without its secrets."""

import os
import re

from yolo_deploy.errors import InputError

# A `Path` leaves only one of the two slashes.
SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+(?=://)|rtsps?|https?)://?", re.IGNORECASE)


def scheme_of(source: object) -> str | None:
    """`rtsp` for `rtsp://camera/1`, and None for what is not a URL."""
    match = SCHEME.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None


def after_scheme(url: str) -> str:
    """`camera/1` for `rtsp://camera/1`."""
    return SCHEME.sub("", url.strip(), count=1)


def refuse_url(path: object) -> None:
    """Raise `InputError` for a URL in place of a path, whose own error would show its password."""
    if scheme_of(text := str(path)) and not os.path.lexists(text):
        raise InputError(
            f"{without_secrets(text)} is a URL, and only `yolo_deploy.frames` opens those, "
            "given as text"
        )


def without_secrets(url: str) -> str:
    """The scheme, host and path of a URL.

    Cameras take passwords before the host, in the query, and as `key=value` in the path. People
    type them unescaped, so this drops all up to the last `@` and all from the first parameter.
    """
    login, _, address = after_scheme(url).rpartition("@")
    if re.search(r"[/?].*=", login):  # the `@` may be in a parameter, and a secret may follow it
        address = "..."
    return f"{scheme_of(url)}://{re.split(r'[?#;&=]', address)[0]}"
