"""The last candidate of `optimize`: the winner among the others, with the fast resize.

The resize does not depend on the network, so it is tried only once.
"""

import math
from collections.abc import Sequence

from msgspec import structs

from yolo_deploy.export.check import Checker, combined
from yolo_deploy.export.tuning import measuring
from yolo_deploy.export.tuning.candidates import Passed
from yolo_deploy.export.tuning.variants import FAST_RESIZE
from yolo_deploy.export.tuning.winner import Timed, lead_and_noise
from yolo_deploy.images.views import Pixels, size_of
from yolo_deploy.verify.parity import MISSES


def could_help(exact: Passed, frames: Sequence[Pixels]) -> bool:
    """Whether a candidate resizes these frames on the host, and not yet with the fast resize."""
    metadata = exact.metadata
    resized = any(size_of(frame) != metadata.input_size for frame in frames)
    on_host = exact.candidate.device == "cpu" and metadata.has_fast_resize
    return resized and on_host and not metadata.fast_resize


def twin_of(exact: Passed) -> Passed:
    """The same file with the fast resize. Nothing is known yet of its time or its accuracy."""
    row = structs.replace(exact.candidate, passes=(*exact.candidate.passes, FAST_RESIZE))
    row.latency_ms = row.agreement = row.map_11point = None
    metadata = structs.replace(exact.metadata, fast_resize=True)
    return structs.replace(exact, candidate=row, metadata=metadata)


def checked(fast: Passed, exact: Passed, checker: Checker) -> Passed:
    """`fast` with the record of its check. It is marked as dropped if its boxes differ too much."""
    with fast() as runner:
        record = checker.in_runner(runner, fast.path, fast.images)
    row = fast.candidate
    row.agreement = record.parity.agreement if record.parity else None
    if row.agreement is not None and row.agreement < 1 - MISSES:
        row.dropped = f"fewer than {1 - MISSES:.0%} of the boxes agree with the exact resize's"
    return structs.replace(fast, metadata=combined([record, exact.metadata]))


def timed(exact: Passed, fast: Passed, frames: Sequence[Pixels], batch: int) -> list[Timed]:
    """Time the two against each other, and set the latency of `fast`."""
    exact_ms, fast_ms = measuring.time_rounds([exact, fast], frames, batch, lambda done: None)
    # The machine's speed may have changed since the others were timed, so only the ratio is used.
    lead, _ = lead_and_noise(fast_ms, exact_ms)
    fast.candidate.latency_ms = (exact.candidate.latency_ms or 0) / math.exp(lead)
    return [Timed(exact.candidate, exact_ms), Timed(fast.candidate, fast_ms)]
