"""The user's decode function as a graph apart from the network's, so that no pass changes it.

The two are joined only when a file is written. `raw_output` is the tensor between them.
"""

import logging

import onnx_ir as ir
from msgspec import structs

from yolo_deploy.errors import InputError
from yolo_deploy.export.source import Source
from yolo_deploy.extras import require
from yolo_deploy.graph.builder import FLOAT, GraphBuilder, Value, port
from yolo_deploy.graph.decode import first_max
from yolo_deploy.passes.layers import attribute, first_input
from yolo_deploy.spec.decoded import DECODE_STAGE, RAW_OUTPUT
from yolo_deploy.spec.spec import Dialect, Size, Spec
from yolo_deploy.spec.tensors import NETWORK_INPUT, NETWORK_OUTPUT

log = logging.getLogger(__name__)

DOUBLE, INT64 = ir.DataType.DOUBLE, ir.DataType.INT64
OTHER_PRODUCTS = {"Gemm", "Einsum", "Conv"}  # an engine treats them as it does a `MatMul`


def network_and_decoder(source: Source) -> tuple[ir.Graph, ir.Graph | None]:
    """The source's network, and the graph of its decode function if it has one. This is slow."""
    if not source.metadata.spec.dialect.decoded:
        return source.network(), None
    if source.checkpoint:
        return _traced_apart(source)
    whole = source.network()
    network = ir.convenience.extract(whole, [NETWORK_INPUT], [RAW_OUTPUT])
    return network, ir.convenience.extract(whole, [RAW_OUTPUT], [NETWORK_OUTPUT])


def joined(network: ir.Graph, decoder: ir.Graph | None) -> ir.Graph:
    """One graph from `network_input` to `network_output`."""
    if decoder is None:
        return network
    op = GraphBuilder("network")
    planes = op.copy_of(network.inputs[0])
    rows = op.embed(decoder, op.embed(network, planes))
    return op.graph([planes], [rows], network.opset_imports[""])


def _traced_apart(source: Source) -> tuple[ir.Graph, ir.Graph]:
    require("onnxscript")
    from yolo_deploy.export.trace import trace
    from yolo_deploy.networks.checkpoint import Checkpoint
    from yolo_deploy.networks.decoder import Decoded

    checkpoint, spec = source.checkpoint, source.metadata.spec
    assert isinstance(checkpoint, Checkpoint)
    both = checkpoint.network
    assert isinstance(both, Decoded)
    width = both.decoder.width
    log.info("Tracing %s: %s", source.name, spec)
    network = trace(both.module, spec, one_image=bool(checkpoint.batch_fault), width=width)
    network.outputs[0].name = RAW_OUTPUT

    # `trace` takes networks, so the function's input is given as a grey image of one row.
    grey = Dialect(name="grey", channels="grey").for_decoder()
    try:
        traced = trace(both.decoder, structs.replace(spec, dialect=grey, size=Size(width, 1)))
    except InputError as error:
        cause = str(error).partition(". ")[0].replace("the network", "the decode function")
        raise InputError(f"{cause}. Use plain operators, and `torch.where` for masks.") from error
    return network, _for_every_runtime(traced, width, spec)


def _for_every_runtime(traced: ir.Graph, width: int, spec: Spec) -> ir.Graph:
    """The function from `raw_output` on, without the operators and types that some runtime lacks.

    docs/explanation/nms.md says why decoding has no `ArgMax` and no `MatMul`.
    """
    op = GraphBuilder(DECODE_STAGE)
    _doubles_to_floats(traced)
    for value in traced.initializers.values():
        op.copy_of(value).name = f"{DECODE_STAGE}:{value.name}"
    raw = port(RAW_OUTPUT, "float32", ["N", width])
    op.replace(traced.inputs[0], op.Reshape(raw, [-1, 1, 1, width]))
    for node in traced:
        if node.op_type in OTHER_PRODUCTS:
            raise InputError(
                f"the decode function uses {node.op_type}, which an engine may not compute in "
                "FP32. Write it as a product and a sum, such as `(a * b).sum(-1)`."
            )
        if node.op_type in ("ArgMax", "ArgMin"):
            op.replace(node.outputs[0], _first_extreme(op, node))
        elif node.op_type == "MatMul":
            op.replace(node.outputs[0], _product_and_sum(op, node))
        else:
            node.name = f"{DECODE_STAGE}/{node.op_type}"
            for value in op.copy(node):
                value.name = f"{DECODE_STAGE}:{value.name}"
    rows = port(NETWORK_OUTPUT, "float32", ["N", spec.output_width], op.copy_of(traced.outputs[0]))
    return op.graph([raw], [rows])


def _doubles_to_floats(graph: ir.Graph) -> None:
    """Anchors from a NumPy array are FP64, which TensorRT lacks."""
    for node in graph:
        if node.op_type == "Cast" and attribute(node, "to", None) == DOUBLE:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        for value in [*node.inputs, *node.outputs]:
            if value and value.dtype == DOUBLE:
                value.type = ir.TensorType(FLOAT)
                if value.const_value is not None:
                    value.const_value = ir.Tensor(value.const_value.numpy().astype("float32"))


def _first_extreme(op: GraphBuilder, node: ir.Node) -> Value:
    """`ArgMax` or `ArgMin` with ties going to the lower index, as they do in PyTorch."""
    source = first_input(node)
    assert source.shape
    axis = attribute(node, "axis", 0) % len(source.shape) - len(source.shape)
    count = source.shape[axis]
    assert isinstance(count, int)
    values = op.Cast(op.copy_of(source), to=FLOAT)
    index = first_max(op, values if node.op_type == "ArgMax" else op.Neg(values), count, axis)
    return op.Cast(index if attribute(node, "keepdims", 1) else op.Squeeze(index, [axis]), to=INT64)


def _product_and_sum(op: GraphBuilder, node: ir.Node) -> Value:
    left, right = (op.copy_of(value) for value in node.inputs if value)
    left_rank, right_rank = (len(value.shape or ()) for value in node.inputs if value)
    if right_rank == 1:
        return op.ReduceSum(op.Mul(left, right), [-1], keepdims=0)
    right = op.Unsqueeze(right, [-3]) if left_rank > 1 else right
    return op.ReduceSum(op.Mul(op.Unsqueeze(left, [-1]), right), [-2], keepdims=0)
