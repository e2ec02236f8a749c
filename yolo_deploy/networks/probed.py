"""What a trial run shows of a network, whether it is a module or a file. It needs no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from yolo_deploy.errors import InputError
from yolo_deploy.spec.dialects import DialectFile
from yolo_deploy.spec.fitting import fit
from yolo_deploy.spec.names import read_names
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.spec import VOC_NAMES, Dialect, Size, Spec

BATCH_TOLERANCE = 1e-3  # of the largest output: far above rounding, which varies with the batch


@dataclass(frozen=True, kw_only=True)
class Probed:
    """A network that is known to run, before its output is read as a grid."""

    name: str
    size: Size
    channels: int
    shape: tuple[int, ...]  # of the output for one image
    known: DialectFile | None  # from the `dialect` option or the checkpoint, with `names` applied
    assumed: bool = False  # whether `known` is a guess from the weights' keys
    batch_fault: str | None = None  # why it can be exported only with a `max_batch` of 1
    no_grid_advice: Callable[[], str] = lambda: ""  # sentences to add to such an error

    def spec(self) -> Spec:
        """Fit the known dialect to the network. Raises `InputError` if it does not fit."""
        assert self.known
        dialect = self.dialect()
        names = self.known.names or VOC_NAMES
        try:
            return fit(dialect, names, self.size, self.shape, self.known.grid)
        except InputError as error:
            if "does not fit" not in str(error):
                raise
            raise InputError(f"{error}{self.no_grid_advice()}") from error

    def class_names(self, options: CheckpointOptions) -> tuple[str, ...] | None:
        """The class names, if the user or the checkpoint gives them."""
        if self.known:
            return self.known.names
        return None if (given := options.get("names")) is None else read_names(given)

    def dialect(self) -> Dialect:
        """The known dialect, changed to grey images if the network has one input channel."""
        assert self.known
        dialect = self.known.dialect
        if self.channels == dialect.input_channels:
            return dialect
        if self.channels == 3:
            raise InputError(
                'the network takes 3 channels, and the dialect says `channels = "grey"`'
            )
        if len({*zip(dialect.mean, dialect.std, strict=True)}) > 1:
            raise InputError(
                f"the network takes 1 channel, and the dialect {dialect.name} normalises 3 "
                'differently. In a dialect file, set `channels = "grey"` with one `mean` and one '
                "`std`."
            )
        return structs.replace(dialect, channels="grey")
