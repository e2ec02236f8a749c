"""A network that ends in the user's decode function: its place in the graph, and its near ties.

A decode function makes choices, such as a box's top class or a cell's better box, and rounding can
tip a close one. The row then keeps its score and gets another class or box. The checks cannot see
inside the function, so they take such rows as ties if they hold a small share of all the score.
"""

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.tolerances import LOW_CONF

RAW_OUTPUT = "raw_output"  # the flat tensor between the network and the function
DECODE_STAGE = "decode"  # the function's nodes are named `decode/Operator`


def share_of_ties(scores: Floats, tied: NDArray[np.bool_]) -> float:
    """The share of the rows' total score that the tied rows hold.

    The strongest tie is left out, since one box can hold most of an image's score. Faint rows
    are left out too.
    """
    weights = np.where(scores >= LOW_CONF, scores, 0)
    strongest = weights[tied].max(initial=0)
    return float((weights[tied].sum() - strongest) / max(weights.sum() - strongest, LOW_CONF))
