"""`decode=`: the user's own function from the network's output to boxes, as its last part.

The function is checked when it is attached, so that a mistake is named before any slow work.
docs/how-to/decode.md describes it.
"""

import copy
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from yolo_deploy.errors import InputError, option
from yolo_deploy.graph.limits import check_limits
from yolo_deploy.networks.probe import Network, flat_output
from yolo_deploy.networks.user_module import describe_error, imported
from yolo_deploy.spec.fitting import decoded_spec
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import VOC_NAMES, Spec
from yolo_deploy.spec.tolerances import LIMITS

DecodeFunction = Callable[..., Any]

RETURNS = "boxes [N, K, 4], scores [N, K] and class ids [N, K]"
FURTHEST_CENTRE = 1.5  # in fractions of the input, for the median box
RANDOM_ROWS = 2000  # enough for each class to be the top one somewhere


def with_decoder(network: Network, decode: str | DecodeFunction) -> "DecodedNetwork":
    """The network followed by a decode function, or by the one that `FILE.py:NAME` names.

    Raises `InputError` if the function cannot be exported, or its results are evidently wrong.
    """
    decoder = Decoder(_function(decode), network.shape)
    outputs = _outputs_for_noise(network)
    with torch.no_grad(), redirect_stdout(sys.stderr):
        rows = _rows_in_a_batch(decoder, outputs)
        _check_boxes(rows[..., :4], network)
        classes = _count_classes(decoder, rows)
        _check_tracing(decoder)
    shape, module = tuple(rows.shape[1:]), Decoded(network.module, decoder).eval()
    parts: dict[str, Any] = vars(network) | {"module": module, "shape": shape}
    decoded = DecodedNetwork(**parts, bare=network, decoder=decoder, classes=classes)
    if decoded.known:
        check_limits(Metadata(spec=decoded.spec(), max_det=1))
    return decoded


@dataclass(frozen=True)
class DecodedNetwork(Network):
    """A network that ends in a decode function. Its `shape` is that of the rows, `(K, 6)`."""

    bare: Network = field(kw_only=True)  # without the function
    decoder: "Decoder" = field(kw_only=True)
    classes: int = field(kw_only=True)  # one more than the highest class id that was seen

    def decode_rows(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """The function alone, from the bare network's output, `[N, width]`, to `[N, K * 6]`."""
        return flat_output(self.decoder, outputs)

    def spec(self) -> Spec:
        """The known dialect's preprocessing and rules of NMS, around the function's rows."""
        assert self.known
        names = self.known.names or VOC_NAMES
        if self.classes > len(names) or not (self.known.names or self.classes == len(names)):
            whose = "there are" if self.known.names else "the default is VOC's"
            raise InputError(
                f"the decode function gives class ids up to {self.classes - 1}, and {whose} "
                f"{len(names)} class names. Ids count from 0. Give the names with "
                f"{option('names')}."
            )
        return decoded_spec(self.dialect(), names, self.size, self.shape[0])


class Decoded(nn.Module):
    """A network and its decoder, which an export and an FP16 runtime take apart again."""

    def __init__(self, module: nn.Module, decoder: "Decoder") -> None:
        super().__init__()
        self.module, self.decoder = module, decoder

    def forward(self, planes: Tensor) -> Tensor:
        """`[N, C, H, W]` to `[N, K, 6]`."""
        rows: Tensor = self.decoder(self.module(planes))
        return rows


class Decoder(nn.Module):
    """A decode function as a module that gives one FP32 tensor."""

    def __init__(self, function: DecodeFunction, shape: Sequence[int]) -> None:
        super().__init__()
        self.function = function
        self.shape = tuple(shape)  # of the network's output for one image
        self.width = int(np.prod(shape))
        self.eval()

    def forward(self, output: Tensor) -> Tensor:
        """The network's output, flat or not, to `[N, K, 6]`: x1, y1, x2, y2, score and class id."""
        # The function gets a copy, which it may change in place.
        output = output.reshape(output.shape[0], *self.shape).clone()
        boxes, scores, ids = _unpacked(self.function(output), output.shape[0])
        return torch.cat([boxes.float(), scores.float()[..., None], ids.float()[..., None]], dim=2)

    def program(self) -> torch.export.ExportedProgram:
        """The function's operations and constants, traced for a batch of any size."""
        batch = {0: torch.export.Dim("N")}
        example = torch.zeros(2, self.width)
        return torch.export.export(self, (example,), dynamic_shapes=[batch], strict=False)

    def on_device(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """The traced function, with its tensors on a GPU, wherever the user's code makes them."""
        forward: Callable[[Tensor], Tensor]
        forward = move_to_device_pass(self.program(), device).module().forward
        return forward


def _function(decode: str | DecodeFunction) -> DecodeFunction:
    if isinstance(decode, str):
        with imported(decode, "decode") as code:
            decode = code.function
    if isinstance(decode, type):
        raise InputError(
            f"{option('decode')} takes a function or an instance, and {decode.__name__} is a class"
        )
    if not callable(decode):
        raise InputError(
            f"{option('decode')} takes a function or FILE.py:NAME, not {type(decode).__name__}"
        )
    return copy.deepcopy(decode).float().cpu() if isinstance(decode, nn.Module) else decode


def _unpacked(result: object, batch: int) -> Sequence[Tensor]:
    """The function's three tensors. Raises `InputError` if it returned anything else."""
    parts: Sequence[Any] = result if isinstance(result, tuple | list) else [result]
    if len(parts) == 3 and all(isinstance(part, Tensor) for part in parts):
        boxes, scores, ids = parts
        fits = scores.ndim == 2 and scores.shape[0] == batch and scores.shape[1] > 0
        if fits and ids.shape == scores.shape and boxes.shape == (*scores.shape, 4):
            return parts
    found = [
        f"a tensor {list(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
        for part in parts
    ]
    raise InputError(
        f"the decode function must return three PyTorch tensors: {RETURNS}. For N = {batch}, it "
        f"returns {', '.join(found) or 'nothing'}."
    )


# The checks


def _outputs_for_noise(network: Network) -> Tensor:
    """The network's flat output for two images of noise that differ in contrast."""
    shape = 1, network.channels, network.size.height, network.size.width
    noise = np.random.default_rng(0).random(shape, np.float32)
    return torch.tensor(np.concatenate([network.run(noise), network.run(3 * noise - 2.5)]))


def _run(decoder: Decoder, outputs: Tensor) -> Tensor:
    try:
        rows: Tensor = decoder(outputs)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"the decode function fails on the network's output, {[len(outputs), *decoder.shape]}: "
            + describe_error(error)
        ) from error
    return rows


def _rows_in_a_batch(decoder: Decoder, outputs: Tensor) -> Tensor:
    """The rows for some outputs. Raises `InputError` unless each gets the same rows alone."""
    outputs = torch.cat([outputs, _random_outputs(decoder, 1)])
    alone = [_run(decoder, output[None])[0] for output in outputs]
    if len({len(rows) for rows in alone}) > 1:
        raise InputError(
            "the decode function gives another number of boxes for each image. Return every box, "
            "whatever its score: the conf threshold and NMS come afterwards."
        )
    together, wanted, limits = _run(decoder, outputs), torch.stack(alone), LIMITS["fp32"]
    assert limits
    if together.shape != wanted.shape or not torch.allclose(
        together, wanted, limits.boxes, limits.boxes, equal_nan=True
    ):
        raise InputError(
            "the decode function gives an image other boxes in a batch than alone. Make it keep "
            "the images apart, on the first axis, and use no random numbers."
        )
    return together[:-1]


def _random_outputs(decoder: Decoder, count: int) -> Tensor:
    """Under a half, so that a value that the function takes as a class id rounds to 0."""
    return torch.rand(count, decoder.width, generator=torch.Generator().manual_seed(0)) / 2


def _check_boxes(boxes: Tensor, network: Network) -> None:
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    if (typical := float(centres.nanmedian())) > FURTHEST_CENTRE:
        raise InputError(
            f"the decode function's boxes are not fractions from 0 to 1: a typical centre is at "
            f"{typical:.3g}. Divide pixels by the input's size, {network.size}, and cells by the "
            "grid's."
        )


def _count_classes(decoder: Decoder, rows: Tensor) -> int:
    """One more than the highest class id, in these rows and in those of random outputs."""
    ids = rows[..., 5][rows[..., 4] > 0]
    if len(odd := ids[(ids < 0) | (ids != ids.floor())]):
        raise InputError(
            f"the decode function gives the class id {float(odd[0]):g}, and ids are whole numbers "
            f"from 0. It must return {RETURNS}, in that order."
        )
    random = _run(decoder, _random_outputs(decoder, RANDOM_ROWS // rows.shape[1] + 1))
    ids = torch.cat([ids, random[..., 5][random[..., 4] > 0], torch.zeros(1)])
    return int(ids.nan_to_num(0, 0, 0).max()) + 1


def _check_tracing(decoder: Decoder) -> None:
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            decoder.program()
    except MemoryError:
        raise
    except Exception as error:
        error.args = (str(error).strip().partition("\n")[0],)  # pages of advice follow
        raise InputError(
            f"the decode function cannot be traced: {describe_error(error)}. It must work on whole "
            "tensors, for a batch of any size: no loop over the images, no `if` on a value, no "
            "selection by a mask, no `.item()` and no NumPy."
        ) from error
