"""How far two results may differ and still count as the same, for every check.

docs/reference/checks.md describes the checks. Boxes are in fractions of the image.
"""

from typing import NamedTuple


class Limits(NamedTuple):
    """How far a network's decoded output may lie from the reference's."""

    scores: float
    boxes: float


# Every check
ROUNDING = 1e-5  # what FP32 arithmetic alone can change in a score or a box
LOW_CONF = 0.001  # a box with a lower score is "faint": nobody asks for it, and no mAP counts it
MOST_OVERLAP_NOISE = 0.1  # the most IoU that noise in a small box's corners may excuse

# The parity check. Every precision that a network runs in is here, from the most exact. A precision
# without limits is judged by its detections instead.
LIMITS: dict[str, Limits | None] = {
    "fp32": Limits(1e-4, 1e-4),
    "fp16": Limits(2e-2, 1e-2),
    "bf16": Limits(1e-1, 6e-2),
    "int8": None,
}
LOOSEST_LIMITS = max(filter(None, LIMITS.values()))  # no `tolerance` goes past these
RARE_TIES = 0.01  # the share of all boxes that ties may move in one runtime and not in another

# Ties in the user's decode function: the share of all the score that their rows may hold
DECODER_TIES = 5  # over all images, RARE_TIES and this many times the limit for scores
DECODER_TIES_IN_AN_IMAGE = 0.5

# The parity check of a precision that is judged by its detections
LEAST_IMAGES, LEAST_BOXES = 16, 16  # that a verdict takes
MISSES, MOST_MISSES = 0.1, 0.2  # the share of boxes without a partner: as a rule, and at most
PARTNER_IOU = 0.7
PARTNER_SLACK = 0.05  # how far under the threshold a partner's score may lie
PARTNER_SLACK_SHARE = 0.2  # the same as a share of the threshold, where that is less
LOWEST_THRESHOLD = 0.005
BATCH_DRIFT = 2  # in a batch, an image may have this many times the error that it has alone

# The check against the user's own detections
FEWEST_EXPECTED_BOXES = 5
PIXEL_NOISE = Limits(scores=0.03, boxes=0.02)  # of another JPEG decoder, or a resize in floats
NO_NOISE = 1e-3  # scores that agree this well rule out a wrong mean or std
UNSEEN_NOISE = 1.5  # times the largest error seen, since only the kept boxes show their errors
MOST_NEAR_TIES = 0.25  # as a share of the boxes that agree
CLEARLY_CLOSER = 3  # a setting is ruled out if its errors are this many times another's
THRESHOLD_STEP = 0.05  # a threshold is untested if a value this far from it fits too

# The proof against the user's detect function, in which each stage starts from the same numbers
FUNCTION_GREY_LEVELS = 2  # libraries round a resize, or a conversion to grey, in their own ways
FUNCTION_NETWORK = 5e-3  # of the largest output. On a GPU, the function's convolutions use TF32.
FUNCTION_LIMITS = Limits(scores=1e-4, boxes=0.01)
NETWORK_PIXELS = 2  # a box must be this near too: much code rounds it before scaling it back

# The fingerprint that `load` checks
FINGERPRINT_SLACK = 1e-3  # added to the limits, so that `load` refuses only an error that matters
FINGERPRINT_FAINT_MISSES = 0.05  # the share of all boxes that may differ if they are faint
