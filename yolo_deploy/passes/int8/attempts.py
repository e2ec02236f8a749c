"""INT8 networks to try in turn, each with more of the layers that INT8 hurts left in float."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from yolo_deploy.errors import InputError
from yolo_deploy.passes.int8.calibration import Calibration, calibrate
from yolo_deploy.passes.int8.equalise import equalise
from yolo_deploy.passes.int8.placement import Form
from yolo_deploy.passes.int8.ranges import exact_levels
from yolo_deploy.passes.int8.writing import write_int8
from yolo_deploy.passes.layers import WEIGHTED, layer_name, source_of
from yolo_deploy.passes.observe import channel_statistics
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.passes.pool_first import pool_first
from yolo_deploy.passes.weighted import Array, Weighted
from yolo_deploy.spec.tensors import NETWORK_INPUT

log = logging.getLogger(__name__)

FLOAT_SHARES = (0.1, 0.25, 0.5)  # of the layers, in the attempts after the first
RANKING_IMAGES = 8


def int8_attempts(
    network: ir.Graph, keep: Collection[str], inputs: Sequence[Array], form: Form
) -> Iterator[tuple[ir.Graph, list[str]]]:
    """Yield a network, and the names of its weighted layers that are still in float."""
    network = equalise(pool_first(network), inputs)
    weighted = [node for node in network if node.op_type in WEIGHTED]
    plain = [node for node in weighted if Weighted.of(node)]
    spared = set(weighted[-1:])  # it writes coordinates, which 256 levels cannot hold
    if len(plain) > 2 and not _pixels_fit(plain[0], inputs, form):
        spared.add(plain[0])
    layers = [node for node in plain if node not in spared and layer_name(node) not in keep]
    if not layers:
        raise InputError("no layer is left to quantise, as the last one stays in float")
    statistics = channel_statistics(network, [node.outputs[0] for node in plain], inputs)

    def attempt(chosen: list[ir.Node]) -> tuple[Calibration, tuple[ir.Graph, list[str]]]:
        calibration = calibrate(network, chosen, inputs, statistics, form)
        in_float = [layer_name(node) for node in weighted if node not in chosen]
        return calibration, (write_int8(network, calibration, form), in_float)

    calibration, first = attempt(layers)
    yield first
    errors = _errors_alone(network, calibration, layers, inputs[:RANKING_IMAGES], form)
    worst_first = sorted(layers, key=lambda node: -errors[node])
    for count in sorted({math.ceil(share * len(layers)) for share in FLOAT_SHARES} - {len(layers)}):
        log.info("Trying again with the %d worst of %d layers in float", count, len(layers))
        yield attempt(worst_first[count:])[1]


def _pixels_fit(first: ir.Node, inputs: Sequence[Array], form: Form) -> bool:
    """Whether the first layer can take INT8 pixels with no loss. Half a grey level moves scores."""
    return source_of(first).is_graph_input() and not form.tensorrt and bool(exact_levels(inputs))


def _errors_alone(
    network: ir.Graph,
    calibration: Calibration,
    layers: Sequence[ir.Node],
    inputs: Sequence[Array],
    form: Form,
) -> dict[ir.Node, float]:
    """The squared error in the network's output when only that layer is in INT8."""

    def output(graph: ir.Graph) -> Array:
        session = session_of(graph)
        return np.stack([session.run(None, {NETWORK_INPUT: planes})[0] for planes in inputs])

    exact, errors = output(network), {}
    for node in layers:
        alone = Calibration(calibration.levels, {node: calibration.layers[node]})
        error = output(write_int8(network, alone, form)) - exact
        errors[node] = float(error.var(axis=0).mean())  # a later bias makes up for the mean
    return errors
