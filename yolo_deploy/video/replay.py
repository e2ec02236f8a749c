"""Noticing a recording that is sent without its length, which looks like a camera."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import av

from yolo_deploy.errors import InputError
from yolo_deploy.images.urls import scheme_of
from yolo_deploy.video.read import Decoder

NEVER_RECORDED = {"rtsp", "hls", "dash"}  # these say whether they are live
FEWEST_CHANGES = 4  # a camera in trouble may send the same few still pictures each time


class ReplayGuard:
    """Compares each connection to a source with the one before it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._last: object = None

    def packets(self, decoder: Decoder) -> Iterator[av.Packet[Any]]:
        """Yield one connection's packets. Raises `InputError` if it repeats the last connection."""
        if not scheme_of(self.name) or decoder.format in NEVER_RECORDED:
            return decoder.packets()
        return self._by_whole(decoder) if decoder.format == "mpjpeg" else self._by_start(decoder)

    def _by_start(self, decoder: Decoder) -> Iterator[av.Packet[Any]]:
        """No camera starts two connections with the same picture, to the bit, at the same time."""
        packets = decoder.packets()
        for packet in packets:
            is_picture = packet.stream is decoder.stream and packet.size
            if is_picture:
                self._refuse_repeat((packet.pts, bytes(packet)))
            yield packet
            if is_picture:
                break
        yield from packets

    def _by_whole(self, decoder: Decoder) -> Iterator[av.Packet[Any]]:
        """MJPEG has no clock, and a camera may greet each connection with the same picture."""
        previous, changes, checksum = b"", -1, 0
        try:
            for packet in decoder.packets():
                if picture := bytes(packet):
                    changes += picture != previous
                    previous, checksum = picture, zlib.crc32(picture, checksum)
                yield packet
        except GeneratorExit:  # the source was closed before the connection's end
            changes = 0
            raise
        finally:  # FFmpeg reports the end of such a recording as an error
            if changes >= FEWEST_CHANGES:
                self._refuse_repeat(checksum)

    def _refuse_repeat(self, mark: object) -> None:
        if mark == self._last:
            raise InputError(
                f"{self.name} is a recording that looks like a camera. It was read as a live "
                "source, so frames were dropped. Download it, and give the file."
            )
        self._last = mark
