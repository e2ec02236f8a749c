"""The options of `serve`. `--help` imports this module, so it must not import the server."""

import ipaddress
import math
import os
from dataclasses import dataclass
from typing import Annotated

from yolo_deploy.errors import UsageError, option
from yolo_deploy.spec.flags import Flag, Options

KEY_VARIABLE = "YOLO_DEPLOY_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    """Where to listen, and the limits on a request."""

    host: Annotated[
        str, Flag(f"The address to listen on. Any but loopback needs a key in {KEY_VARIABLE}.")
    ] = "127.0.0.1"
    port: Annotated[int, Flag("0 takes any free port.", least=0)] = 8000
    no_auth: Annotated[bool, Flag("Let anyone who can reach --host use the model.")] = False
    max_bytes: Annotated[int, Flag("A larger request gets 413.", least=1)] = 50_000_000
    max_pixels: Annotated[int, Flag("A larger image gets 422.", least=1)] = 50_000_000
    timeout: Annotated[float, Flag("A request that takes longer gets 504.", "SECONDS")] = 30.0
    max_queue: Annotated[int, Flag("With this many images waiting, more get 503.", least=1)] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.port > 65535:
            raise UsageError(f"{option('port')} can be at most 65535")
        if not 0 < self.timeout < math.inf:
            raise UsageError(f"{option('timeout')} must be a positive number, not {self.timeout}")
        if self.key and self.no_auth:
            raise UsageError(f"{KEY_VARIABLE} is set, so leave out {option('no_auth')}")
        if not (self.key or self.no_auth or _is_loopback(self.host)):
            raise UsageError(
                f"other machines could reach {option('host', self.host)}. Put a secret key in the "
                f"environment variable {KEY_VARIABLE}, or give {option('no_auth')} to let all in."
            )

    @property
    def key(self) -> str:
        """The API key, which is no flag since other users of a machine can read a command line."""
        return os.environ.get(KEY_VARIABLE, "").strip()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
