"""Whether a video file is shorter than its own bytes say, where FFmpeg does not tell."""

import uuid
from pathlib import Path
from typing import BinaryIO

HEAD_BYTES = 65_536
MATROSKA_SEGMENT = bytes.fromhex("18538067")
ASF_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
TRANSPORT_PACKET_SIZES = (188, 192, 204)
FLV_TAG_KINDS = (8, 9, 18)  # sound, video and metadata


def is_cut_short(path: Path, kind: str) -> bool:
    """`kind` is FFmpeg's name for the container. False where the container cannot say."""
    size = path.stat().st_size
    with path.open("rb") as file:
        match kind:
            case "mpegts":
                return all(size % packet for packet in TRANSPORT_PACKET_SIZES)
            case "matroska":
                return size < _matroska_size(file.read(HEAD_BYTES))
            case "asf":
                return size < _asf_size(file.read(HEAD_BYTES))
            case "mov":
                return size < _mov_size(file, size)
            case "avi":
                return size < _avi_size(file)
            case "flv":
                return size < _flv_size(file)
    return False


def _mov_size(file: BinaryIO, size: int) -> int:
    """The end of the last box that holds frames. Some cameras add data that is in no box."""
    place = end = 0
    while len(header := file.read(16)) >= 8:
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:  # 0 reaches to wherever the file ends
            break
        place += length
        if header[4:8] in (b"mdat", b"moof"):
            end = place
        file.seek(min(place, size))
    return end


def _avi_size(file: BinaryIO) -> int:
    """The end of the last part, of which a large file has several. A stream states none."""
    end = 0
    while file.read(4) == b"RIFF" and (length := file.read(4)) != b"\xff" * 4:
        end = file.seek(end + 8 + int.from_bytes(length, "little"))
    return end


def _flv_size(file: BinaryIO) -> int:
    """The end of the last tag's data. A tag has a header of 11 bytes, and 4 more follow it."""
    end = 9  # of the file's header
    while file.seek(end + 4) and (header := file.read(4)) and header[0] in FLV_TAG_KINDS:
        end += 4 + 11 + int.from_bytes(header[1:])
    return end


def _matroska_size(head: bytes) -> int:
    """The end of the segment, or 0 if it was written as a stream."""
    before, found, after = head.partition(MATROSKA_SEGMENT)
    if not after:
        return 0
    width = 9 - after[0].bit_length()  # a number's leading zeros give its length
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(after[:width]) & unknown
    return 0 if length == unknown else len(before) + len(found) + width + length


def _asf_size(head: bytes) -> int:
    """The size in the file's properties, or 0 if it was written as a broadcast."""
    properties = head.partition(ASF_FILE_PROPERTIES)[2]
    is_broadcast = int.from_bytes(properties[72:76], "little") & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")
