"""From a checkpoint and the user's options to a network and its spec."""

import logging
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from torch import nn

from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.networks.darknet import read_darknet
from yolo_deploy.networks.decoder import with_decoder
from yolo_deploy.networks.plain import (
    copy_module,
    statistics_guarded,
    unwrapped,
    with_plain_weights,
)
from yolo_deploy.networks.probe import Network, flat_output, probe_network
from yolo_deploy.networks.program import is_program, read_program
from yolo_deploy.networks.trained import read_model_config
from yolo_deploy.networks.user_module import build_user_module
from yolo_deploy.networks.weights import PARAMETRIZED, CheckpointTensors, load_weights, read_tensors
from yolo_deploy.networks.yolov1 import build_recognised, recognise
from yolo_deploy.spec import reference
from yolo_deploy.spec.dialects import (
    DialectFile,
    given_dialect,
    no_dialect_error,
    read_dialect,
    size_of_file,
)
from yolo_deploy.spec.fitting import infer_grid_shape
from yolo_deploy.spec.names import default_names
from yolo_deploy.spec.options import CheckpointOptions, given_size, refuse_building_options
from yolo_deploy.spec.spec import Dialect, Size, Spec

log = logging.getLogger(__name__)

PAPER_SIZE = Size(448, 448)  # at which the projects of the recognised networks train


@dataclass(frozen=True)
class Checkpoint:
    """A network with its weights, and the spec that says what its numbers mean."""

    network: nn.Module  # FP32, on the CPU, in eval mode; gives one tensor for a batch of any size
    spec: Spec
    name: str
    assumed: bool = False  # whether the dialect is a guess from the weights' keys
    batch_fault: str | None = None  # why it can be exported only with a `max_batch` of 1

    @classmethod
    def of(cls, network: Network) -> Self:
        """The network with its known dialect. Raises `InputError` if that does not fit."""
        return cls(
            network.module, network.spec(), network.name, network.assumed, network.batch_fault
        )

    def network_output(
        self, pixels: NDArray[np.uint8], dialect: Dialect | None = None
    ) -> NDArray[np.float32]:
        """The network's flat output for RGB `[N, H, W, 3]`, computed without any graph code."""
        return flat_output(self.network, reference.normalise(pixels, dialect or self.spec.dialect))


def open_checkpoint(
    path: Path, options: CheckpointOptions, default: Spec | None = None
) -> Checkpoint:
    """Build the network, load its weights and fit its spec, or raise `InputError`.

    `default` fills in what the options leave out, as when checking an artifact.
    """
    network = _open(path, options, default, needs_dialect=True)
    checkpoint = Checkpoint.of(_with_any_decoder(network, options))
    if checkpoint.assumed:
        message = (
            f"assumed from the keys of {path.name}: {checkpoint.spec}. A fork with other "
            "conventions gives wrong boxes, and `yolo-deploy identify` finds its dialect. "
            f"Give {option('dialect')} to confirm or replace this one."
        )
        warnings.warn(message, stacklevel=4)  # at the call of `load`
    return checkpoint


def open_network(path: Path, options: CheckpointOptions) -> Network:
    """Like `open_checkpoint`, but it needs no dialect and does not read the output as a grid."""
    return _with_any_decoder(_open(path, options, None, needs_dialect=False), options)


def from_module(module: nn.Module, options: CheckpointOptions) -> Checkpoint:
    """Make a checkpoint of a copy, so the caller's module keeps its mode, device and precision."""
    if options.get("dialect") is None:
        raise no_dialect_error("a module")
    return Checkpoint.of(module_network(module, options))


def module_network(module: nn.Module, options: CheckpointOptions) -> Network:
    """Like `from_module`, but it needs no dialect and does not read the output as a grid."""
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(module).__name__}")
    known, module = given_dialect(options, None), unwrapped(module)
    with statistics_guarded(module):
        network = probe_network(copy_module(module), type(module).__name__, options, known)
    return _with_any_decoder(network, options)


def _with_any_decoder(network: Network, options: CheckpointOptions) -> Network:
    return network if (decode := options.get("decode")) is None else with_decoder(network, decode)


def _open(
    path: Path, options: CheckpointOptions, default: Spec | None, *, needs_dialect: bool
) -> Network:
    """The network comes from the file, a Darknet cfg, the user's code, `train` or the keys."""
    if is_program(path):
        return _open_program(path, options, default, needs_dialect=needs_dialect)
    _check_options(path, options)
    if cfg := options.get("cfg"):
        return _open_darknet(path, Path(cfg), options, default)

    saved = read_tensors(path, options.get("weights_key"))
    config = read_model_config(path)
    known = given_dialect(options, default or (config.spec if config else None))
    if model := options.get("model"):
        if needs_dialect and not known:
            raise no_dialect_error(option("model"))
        with build_user_module(model, options.get("model_args") or {}) as built:
            module = unwrapped(built).float().cpu()
            saved = with_plain_weights(saved, module.state_dict())
            load_weights(module, saved, f"Check {option('model')} and {option('model_args')}.")
            return probe_network(module, path.name, options, known)
    saved = with_plain_weights(saved)
    if config:
        module = config.build()
        load_weights(module, saved, f"Name its network with {option('model')}.")
        return probe_network(module, path.name, options, known, check_batches=False)
    network = _open_recognised(saved, options, known)
    return (
        with_boxes_and_classes(network) if needs_dialect and not options.get("decode") else network
    )


def _check_options(path: Path, options: CheckpointOptions) -> None:
    """Refuse options that do not go with each other or with the file."""
    if options.get("model_args") and not options.get("model"):
        raise InputError(f"{option('model_args')} goes with {option('model')}")
    if options.get("output_layer") and not options.get("model"):
        raise InputError(f"{option('output_layer')} goes with {option('model')}")
    for name in ("model", "weights_key"):
        if options.get("cfg") and options.get(name):
            raise InputError(
                f"{option('cfg')} describes a Darknet file, so it cannot go with {option(name)}"
            )
    if path.suffix.lower() == ".weights" and not options.get("cfg"):
        raise InputError(f"{path} holds Darknet weights, which need {option('cfg', 'FILE')}")


def _open_program(
    path: Path, options: CheckpointOptions, default: Spec | None, *, needs_dialect: bool
) -> Network:
    refuse_building_options(path, options)
    known = given_dialect(options, default)
    if needs_dialect and not known:
        raise no_dialect_error(str(path))
    program = read_program(path)
    _, _, height, width = program.input_shape
    size = size_of_file(path, width, height, options, known)
    network = probe_network(program, path.name, {**options, "imgsz": size}, known)
    advice = f" If the network in {path.name} decodes the grid, export it without that step."
    return replace(network, no_grid_advice=lambda: advice)


def _open_darknet(
    path: Path, cfg: Path, options: CheckpointOptions, default: Spec | None
) -> Network:
    darknet = read_darknet(path, cfg)
    if (imgsz := given_size(options)) and imgsz != darknet.size:
        raise InputError(
            f"{option('imgsz', str(imgsz))} contradicts {cfg}, which says {darknet.size}"
        )
    given = given_dialect(options, default) or read_dialect("darknet")
    names = given.class_names(options.get("names")) or default_names(darknet.classes)
    if len(names) != darknet.classes:
        raise InputError(f"there are {len(names)} names, and {cfg} has {darknet.classes} classes")
    dialect = structs.replace(given.dialect, **darknet.dialect_fields)
    known = DialectFile(dialect, names, darknet.size, darknet.grid)
    return probe_network(darknet.network, path.name, options, known, check_batches=False)


def _open_recognised(
    saved: CheckpointTensors, options: CheckpointOptions, given: DialectFile | None
) -> Network:
    """Open the 24-layer network of a project that is recognised from the checkpoint's keys."""
    if not (found := recognise(saved)):
        keys = listed(list(filter(saved.allows, saved.tensors)), 3)
        message = (
            f"the keys of {saved.path} ({keys}) are of no known architecture. Name its network "
            f"with {option('model', 'FILE.py:NAME')} and its conventions with {option('dialect')}. "
            f"Or export from your own detect function, with {option('detect')}."
        )
        parametrized = any("parametrizations." in key for key in saved.tensors)
        raise InputError(f"{message} {PARAMETRIZED}" if parametrized else message)
    known = given or read_dialect(found.project)
    size = given_size(options) or known.imgsz
    if given and not size:  # without a dialect, the warning shows the size
        assumption = option("imgsz", PAPER_SIZE.width)
        log.info("Assumed %s, at which %s trains", assumption, found.project)
    size = size or PAPER_SIZE
    module = build_recognised(found, saved, size)
    known = known._replace(imgsz=size)
    network = probe_network(module, saved.path.name, options, known, check_batches=False)
    return replace(network, assumed=not given)


def with_boxes_and_classes(network: Network) -> Network:
    """Find a recognised network's B and classes, which a fork may change under the same keys."""
    known, (width,) = network.known, network.shape
    assert known
    shape = infer_grid_shape(width, network.size, known)
    if shape.boxes != known.dialect.boxes:
        log.info("To fit the class names, the output is read as %s", shape)
    known = known._replace(
        dialect=structs.replace(known.dialect, boxes=shape.boxes),
        names=known.names or default_names(shape.classes),
    )
    return replace(network, known=known)
