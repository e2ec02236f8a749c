"""An artifact's fingerprint: what its network gives for one generated image.

`load` compares it in a runtime that the artifact has not passed in. Stored files depend on the
image and on the form of the fingerprint, so neither may ever change.
"""

import numpy as np

from yolo_deploy.images.read import Pixels
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec import reference
from yolo_deploy.spec.decoded import share_of_ties
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Size
from yolo_deploy.spec.tolerances import (
    DECODER_TIES_IN_AN_IMAGE,
    FINGERPRINT_FAINT_MISSES,
    FINGERPRINT_SLACK,
    LIMITS,
    LOOSEST_LIMITS,
    LOW_CONF,
)

MOST_BOXES = 64
PATCHES = {3: 127, 10: 79, 37: 49}  # patches across the image: their range in grey levels


def take_fingerprint(runner: Runner) -> bytes:
    """The fingerprint of the model as it runs here, as little-endian FP32."""
    return _rows(runner).astype("<f4").tobytes()


def matches(runner: Runner, fingerprint: bytes) -> bool:
    """Whether the model gives here what it gave where its fingerprint was taken."""
    ours = _rows(runner)
    if len(fingerprint) != 4 * ours.size:
        return False
    theirs = np.frombuffer(fingerprint, "<f4").reshape(ours.shape)
    parity = runner.metadata.parity
    tolerance, usual_misses = (parity.tolerance, parity.faint_misses) if parity else (1, 0)
    limits = np.minimum(tolerance * np.array(LIMITS[runner.precision] or np.inf), LOOSEST_LIMITS)
    allowed = (
        2 * limits.repeat([2, 4]) + FINGERPRINT_SLACK
    )  # each of the two runtimes may be off by the limit
    close = np.abs(ours - theirs) <= allowed * np.maximum(np.abs(theirs), 1)
    right, scores = close.all(axis=1), np.maximum(ours[:, 1], theirs[:, 1])
    if runner.spec.dialect.decoded:  # a tie in the function moves a box, or sets its score to 0
        scored = close[:, 1] | (ours[:, 1] == 0) | (theirs[:, 1] == 0)
        return bool(scored.all()) and share_of_ties(scores, ~right) <= DECODER_TIES_IN_AN_IMAGE
    clear = scores >= LOW_CONF
    return bool(
        right[clear].all() and (~right).mean() <= 2 * usual_misses + FINGERPRINT_FAINT_MISSES
    )


def _rows(runner: Runner) -> Floats:
    """For boxes from all over the grid: conf, conf times the top class value, x1, y1, x2, y2."""
    (output,) = runner.infer(
        [image(runner.metadata.input_size)], runner.thresholds()
    ).network_output
    grid = reference.decode(output, runner.spec)
    scores = grid.conf * grid.classes.max(axis=1, keepdims=True)
    rows = np.column_stack([grid.conf.ravel(), scores.ravel(), grid.boxes.reshape(-1, 4)])
    count = min(len(rows), MOST_BOXES)
    return rows[np.arange(count) * (len(rows) - 1) // max(count - 1, 1)]


def image(size: Size) -> Pixels:
    """Coloured patches of three sizes, in integer arithmetic that is the same everywhere."""
    pixels = np.zeros((size.height, size.width, 3), np.uint8)
    for patches, levels in PATCHES.items():
        index = np.arange(3 * patches**2, dtype=np.int64).reshape(patches, patches, 3)
        colours = ((index + patches) ** 3 * 48271 % 65521 % (levels + 1)).astype(np.uint8)
        rows, columns = (np.arange(side) * patches // side for side in (size.height, size.width))
        pixels += colours[:, columns][rows]
    return pixels
