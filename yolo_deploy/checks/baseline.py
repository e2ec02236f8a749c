"""What the parity check holds a Runner against."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from yolo_deploy.errors import InputError
from yolo_deploy.images.read import Pixels
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Size


@dataclass(frozen=True)
class Baseline:
    """A checkpoint's own module, or the ONNX file that an artifact was made from."""

    name: str
    precision: str
    size: Size
    run: Callable[[Pixels], Floats]  # RGB [N, H, W, 3] to the network's output, [N, width]
    # Why the network is right only for one image at a time, if so. Finding out may read a file.
    batch_fault: Callable[[], str | None] = lambda: None
    takes_floats: bool = False  # whether the pixels may lie between grey levels
    planted: Sequence[Floats] = ()  # made-up outputs, on which to try decode and NMS too
    _outputs: dict[str, Floats] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, name: str, runner: Runner) -> Self:
        """The network of an artifact, as this Runner runs it."""

        def run(pixels: Pixels) -> Floats:
            return runner.infer(list(pixels), runner.thresholds()).network_output

        return cls(name, runner.precision, runner.metadata.input_size, run)

    def output(self, pixels: Pixels) -> Floats:
        """The network's output for one image on its own. Each image runs only once."""
        if (key := digest(pixels)) not in self._outputs:
            self._outputs[key] = self.run(pixels[None])[0]
        return self._outputs[key]

    def finite_output(self, pixels: Pixels) -> Floats:
        """The same, or an `InputError` that puts the blame here."""
        if not np.isfinite(output := self.output(pixels)).all():
            raise InputError(f"the output of {self.name} itself is not finite")
        return output


def digest(pixels: Pixels) -> str:
    """A short hash that tells whether two images are the same."""
    return hashlib.blake2b(pixels.tobytes(), digest_size=6).hexdigest()
