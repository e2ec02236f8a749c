"""Triton's Python backend around a Runner: encoded images in, boxes in pixels out.

`yolo-deploy triton` copies this file into the repository as model.py. Those copies outlive the
release that wrote them, so it uses only public names.
"""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import yolo_deploy
from yolo_deploy import Detections, InputError, RuntimeFailure


class TritonPythonModel:
    """The class and the three methods that Triton looks for."""

    def initialize(self, args: dict[str, str]) -> None:
        """Load the model that lies beside this file, on the GPU that Triton assigned, if any."""
        folder = Path(args["model_repository"], args["model_version"])
        (model,) = (path for path in folder.glob("model.*") if path.suffix in (".onnx", ".engine"))
        on_gpu = args["model_instance_kind"] == "GPU"
        device = f"cuda:{args['model_instance_device_id']}" if on_gpu else None
        self.runner = yolo_deploy.load(model, device=device, concurrency=1)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Answer each request. Their images are batched, and a bad one fails only its request."""
        calls = [self._submit(request) for request in requests]
        return [self._respond(futures) for futures in calls]

    def finalize(self) -> None:
        """Free the model."""
        self.runner.close()

    def _submit(self, request: Any) -> list[Future[Detections]]:
        images = triton.get_input_tensor_by_name(request, "image").as_numpy()[:, 0]
        given = triton.get_input_tensor_by_name(request, "thresholds")
        rows = [(None, None)] * len(images) if given is None else given.as_numpy().tolist()
        try:
            return [
                self.runner.submit(image, conf, iou)
                for image, (conf, iou) in zip(images, rows, strict=True)
            ]
        except (InputError, RuntimeFailure, MemoryError) as error:
            refused: Future[Detections] = Future()
            refused.set_exception(error)
            return [refused]

    def _respond(self, futures: list[Future[Detections]]) -> Any:
        try:
            batch = [future.result() for future in futures]
        except InputError as error:
            return _failure(error, triton.TritonError.INVALID_ARG)
        except (RuntimeFailure, MemoryError) as error:
            return _failure(error, triton.TritonError.INTERNAL)
        shape = len(batch), self.runner.metadata.rows
        boxes, scores = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)
        classes, names = np.zeros(shape, np.int32), np.full(shape, b"", object)
        for index, found in enumerate(batch):
            used = index, slice(len(found))
            boxes[used], scores[used], classes[used] = found.xyxy, found.confidence, found.class_id
            names[used] = [name.encode() for name in found.class_name]
        outputs = {
            "num_detections": np.array([[len(found)] for found in batch], np.int32),
            "detection_boxes": boxes,
            "detection_scores": scores,
            "detection_classes": classes,
            "detection_names": names,
        }
        return triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()])


def _failure(error: Exception, code: Any) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(str(error) or repr(error), code))
