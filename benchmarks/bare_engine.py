"""The usual way to deploy with TensorRT: an engine of the network alone, and NumPy after it.

It shares the product's streams, buffers and CUDA graphs, so only decode and NMS differ.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import structs

from yolo_deploy import Runner
from yolo_deploy.backends.base import InputImage, RunOptions, Thresholds
from yolo_deploy.backends.tensor_rt import TensorRTBackend
from yolo_deploy.export.engine import build_engine, choose_builder
from yolo_deploy.passes.onnx_file import read_part, save
from yolo_deploy.spec import reference
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.metadata import Builder
from yolo_deploy.spec.tensors import IMAGES, NETWORK_OUTPUT, Outputs, output_types


class BareBackend(TensorRTBackend):
    """An engine whose one output is the network's."""

    def load(self, path: Path) -> None:
        self.outputs = {NETWORK_OUTPUT: self.outputs[NETWORK_OUTPUT]}
        super().load(path)

    def run(self, images: Sequence[InputImage], thresholds: Thresholds, slot: int) -> Outputs:
        batch = next(batch for batch in self.batches[slot] if batch.size >= len(images))
        with self.cuda.current():
            (grids,) = batch.run(images, thresholds)
        types = output_types(self.metadata).values()
        outputs = Outputs(*(np.zeros((len(images), *shape), dtype) for dtype, shape in types))
        for index, (grid, (conf, iou)) in enumerate(zip(grids, thresholds, strict=True)):
            found = reference.detect(grid, self.metadata.spec, conf, iou, self.metadata.rows)
            outputs.counts[index] = count = len(found.scores)
            outputs.boxes[index, :count] = found.boxes
            outputs.scores[index, :count] = found.scores
            outputs.classes[index, :count] = found.classes
        return outputs._replace(network_output=grids)


def bare_runner(graph: Path, builder: Builder, concurrency: int) -> Runner:
    """Build an exported file's network, with its resize and normalisation, and open it."""
    metadata = read_metadata(graph)
    # An engine with fixed thresholds has no input for them.
    thresholds = metadata.conf, metadata.spec.dialect.iou
    metadata = structs.replace(metadata, fixed_thresholds=thresholds)
    network, plan = graph.with_name("bare.onnx"), graph.with_name("bare.engine")
    save(read_part(graph, [IMAGES], [NETWORK_OUTPUT]), network)
    engine = build_engine(choose_builder(builder), network, plan, metadata, throughput=True)
    settings = RunOptions("cuda", metadata.precision, concurrency=concurrency)
    return Runner(BareBackend(plan, structs.replace(metadata, engine=engine), settings))
