"""A lean HTTP client, and a server in a child process. The client shares the server's cores."""

import asyncio
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Server(NamedTuple):
    process: subprocess.Popen
    port: int


@contextmanager
def running(module: str, *arguments: object) -> Iterator[Server]:
    """Start a module that prints its URL on loopback, and stop it afterwards."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)
            yield Server(process, int(next(filter(None, lines))[1]))
        finally:
            process.terminate()


def request(path: str, body: bytes | None = None) -> bytes:
    method, body = ("GET", b"") if body is None else ("POST", body)
    head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


async def exchange(
    connection: tuple[asyncio.StreamReader, asyncio.StreamWriter], sent: bytes
) -> tuple[int, bytes]:
    """Send a request, and return the status and the body of its answer."""
    reader, writer = connection
    writer.write(sent)
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(re.search(rb"content-length: (\d+)", head, re.I)[1])
    return int(head[9:12]), await reader.readexactly(length)
