"""From a checkpoint and the user's options to a network and its spec."""

import copy
import logging
import tomllib
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from torch import nn

from yolo_deploy.errors import InputError, listed
from yolo_deploy.files import StrPath, read_text
from yolo_deploy.networks import known_architectures
from yolo_deploy.networks.darknet import read_darknet
from yolo_deploy.networks.network import Network, examine, run
from yolo_deploy.networks.saved import Saved, read_saved
from yolo_deploy.networks.trained import read_blueprint
from yolo_deploy.networks.user_module import build_user_module
from yolo_deploy.networks.weights import load_into
from yolo_deploy.spec import reference
from yolo_deploy.spec.dialects import BUILT_IN, Conventions, read_dialect
from yolo_deploy.spec.fitting import read_width
from yolo_deploy.spec.options import CheckpointOptions, given_size
from yolo_deploy.spec.spec import VOC_NAMES, Dialect, Size, Spec

log = logging.getLogger(__name__)

PAPER_SIZE = Size(448, 448)  # at which the projects of the known architectures train


@dataclass(frozen=True)
class Checkpoint:
    """A network with its weights, and what its numbers mean."""

    network: nn.Module  # FP32, on the CPU, in eval mode; gives one tensor for a batch of any size
    spec: Spec
    name: str
    assumed: bool = False  # whether the dialect is a guess from the weights' keys

    def network_output(
        self, pixels: NDArray[np.uint8], dialect: Dialect | None = None
    ) -> NDArray[np.float32]:
        """The network's flat output for RGB `[N, H, W, 3]`, by way of no graph code."""
        return run(self.network, reference.normalise(pixels, dialect or self.spec.dialect))


def open_checkpoint(
    path: Path, options: CheckpointOptions, default: Spec | None = None
) -> Checkpoint:
    """Build the network, load its weights and fit its spec, or raise `InputError`.

    `default` fills in what the options leave out, as when checking an artifact.
    """
    network = _open(path, options, default, needs_dialect=True)
    checkpoint = Checkpoint(network.module, network.spec(), network.name, network.assumed)
    if checkpoint.assumed:
        message = (
            f"assumed from the keys of {path.name}: {checkpoint.spec}. A fork with other "
            "conventions gives wrong boxes, and `yolo-deploy identify` finds its dialect. "
            "Give --dialect (`dialect` in Python) to confirm or replace this one."
        )
        warnings.warn(message, stacklevel=4)  # at the call of `load`
    return checkpoint


def open_network(path: Path, options: CheckpointOptions) -> Network:
    """As `open_checkpoint`, but it needs no dialect and does not read the output as a grid."""
    return _open(path, options, None, needs_dialect=False)


def from_module(module: nn.Module, options: CheckpointOptions) -> Checkpoint:
    """Works on a copy, so the caller's module keeps its mode, device and precision."""
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if not (known := _conventions(options, None)):
        raise InputError("a module needs a dialect, since weights do not say how to read it")
    module = _unwrapped(module)
    with InputError.explaining("cannot copy the module", Exception):
        module = copy.deepcopy(module)
    network = examine(module, type(module).__name__, options, known)
    return Checkpoint(network.module, network.spec(), network.name)


def _open(
    path: Path, options: CheckpointOptions, default: Spec | None, *, needs_dialect: bool
) -> Network:
    model = options.get("model")
    for flag, key in (("--model-arg", "model_args"), ("--output-layer", "output_layer")):
        if options.get(key) and not model:
            raise InputError(f"{flag} goes with --model")
    if cfg := options.get("cfg"):
        return _open_darknet(path, Path(cfg), options, default)
    if path.suffix.lower() == ".weights":
        raise InputError(f"{path} holds Darknet weights, which need --cfg FILE")

    saved, blueprint = read_saved(path, options.get("weights_key")), read_blueprint(path)
    known = _conventions(options, default or (blueprint.spec if blueprint else None))
    if model:
        if needs_dialect and not known:
            raise InputError(
                "--model needs --dialect, since weights do not say how to read their output. "
                "If you do not know it, `yolo-deploy identify` finds it."
            )
        module = _unwrapped(build_user_module(model, options.get("model_args") or {}))
        load_into(module.float().cpu(), saved, "Check --model and --model-arg.")
        return examine(module, path.name, options, known)
    if blueprint:
        load_into(module := blueprint.build(), saved, "Name its network with --model.")
        return examine(module, path.name, options, known, ours=True)
    network = _open_known_architecture(saved, options, known)
    return _with_classes(network, options.get("dialect")) if needs_dialect else network


def _open_known_architecture(
    saved: Saved, options: CheckpointOptions, known: Conventions | None
) -> Network:
    if not (found := known_architectures.recognise(saved)):
        keys = listed(list(filter(saved.allows, saved.tensors)), 3)
        raise InputError(
            f"the keys of {saved.path} ({keys}) are of no known architecture. "
            "Name its network with --model FILE.py:NAME and its conventions with --dialect."
        )
    assumed, known = not known, known or read_dialect(found.project)
    size = given_size(options) or known.imgsz
    if not size and not assumed:
        log.info("Assumed --imgsz %d, at which %s trains", PAPER_SIZE.width, found.project)
    size = size or PAPER_SIZE
    module = known_architectures.build(found, saved, size)
    known = known._replace(imgsz=size)
    return replace(examine(module, saved.path.name, options, known, ours=True), assumed=assumed)


def _with_classes(network: Network, dialect: StrPath | None) -> Network:
    """Settle a known architecture's B and classes, which a fork may change under the same keys."""
    known, (width,) = network.known, network.shape
    assert known
    keys = tomllib.loads(read_text(Path(dialect))) if dialect and dialect not in BUILT_IN else {}
    reading = read_width(width, network.size, known, boxes_stated="boxes" in keys)
    if reading.boxes != known.dialect.boxes:
        log.info("To fit the class names, the output is read as %s", reading)
    known = known._replace(
        dialect=structs.replace(known.dialect, boxes=reading.boxes),
        names=known.names or _default_names(reading.classes),
    )
    return replace(network, known=known)


def _open_darknet(
    path: Path, cfg: Path, options: CheckpointOptions, default: Spec | None
) -> Network:
    for flag, key in (("--model", "model"), ("--weights-key", "weights_key")):
        if options.get(key):
            raise InputError(f"--cfg describes a Darknet file, so it cannot go with {flag}")
    module, size, grid, classes, rules = read_darknet(path, cfg)
    if (imgsz := given_size(options)) and imgsz != size:
        raise InputError(f"--imgsz {imgsz} contradicts {cfg}, which says {size}")
    known = _conventions(options, default) or read_dialect("darknet")
    names = known.class_names(options.get("names")) or _default_names(classes)
    if len(names) != classes:
        raise InputError(f"there are {len(names)} names, and {cfg} has {classes} classes")
    known = Conventions(structs.replace(known.dialect, **rules), names, size, grid)
    return examine(module, path.name, options, known, ours=True)


def _conventions(options: CheckpointOptions, spec: Spec | None) -> Conventions | None:
    """The dialect that was given, with what it leaves out taken from `spec`."""
    given = read_dialect(dialect) if (dialect := options.get("dialect")) else None
    if not spec:
        return given
    given = given or Conventions(spec.dialect)
    same_size = (given_size(options) or given.imgsz or spec.size) == spec.size
    return given._replace(
        names=given.names or spec.names,
        imgsz=given.imgsz or spec.size,
        grid=given.grid or (Size(spec.columns, spec.rows) if same_size else None),
    )


def _default_names(classes: int) -> tuple[str, ...]:
    return VOC_NAMES if classes == len(VOC_NAMES) else tuple(map(str, range(classes)))


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DataParallel and torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)
