"""ONNX Runtime: opening a session, and running it on the CPU."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from yolo_deploy.backends.base import Backend, InputImage, LayerSeconds, RunOptions, Thresholds
from yolo_deploy.cores import default_threads
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.extras import require
from yolo_deploy.files import scratch_folder
from yolo_deploy.images.read import Pixels
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.tensors import OUTPUTS, Outputs

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
BATCH_AXIS = "N"  # its name in an exported graph


# An ONNX model of y = Conv(x, x) on one pixel, spelt out since the `onnx` package may be absent
ONE_CONVOLUTION = (
    b"\x08\x08B\x02\x10\x11:<\n\x0f\n\x01x\n\x01x\x12\x01y\x22\x04Conv\x12\x01g"
    b"Z\x1b\n\x01x\x12\x16\n\x14\x08\x01\x12\x10"
    b"\n\x02\x08\x01\n\x02\x08\x01\n\x02\x08\x01\n\x02\x08\x01"
    b"b\t\n\x01y\x12\x04\n\x02\x08\x01"
)


def open_session(
    model: Path | bytes,
    gpu: int | None = None,
    threads: int | None = None,
    *,
    eight_bit_weights: bool = False,
    batch: int | None = None,
    cuda_options: Mapping[str, object] | None = None,
    profile_to: Path | None = None,
) -> Any:
    """An `InferenceSession` on the CPU, or on the GPU of this index and nowhere else.

    With `batch` it takes only that batch size, and works out every shape when it is opened.
    """
    # Not at the top, since the graph passes import this module and most need no ONNX Runtime.
    require("onnxruntime")
    import onnxruntime as ort  # type: ignore[import-untyped]

    ort.disable_telemetry_events()  # in case the application imported it before us
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = threads or default_threads() or 0
    # A thread that spins while it waits takes a core from decoding, resizing and other calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.spin_duration_us", "10")
    if eight_bit_weights:  # without VNNI, the fast INT8 kernels would saturate on them
        options.add_session_config_entry("session.x64quantprecision", "1")
    if batch:
        options.add_free_dimension_override_by_name(BATCH_AXIS, batch)
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    provider: tuple[str, dict[str, object]] = (CPU, {})
    if gpu is not None:
        with redirect_stdout(sys.stderr):  # it prints what it cannot find
            ort.preload_dlls()
        provider = (CUDA, {"device_id": gpu, "use_tf32": 0, **(cuda_options or {})})
    with RuntimeFailure.explaining("ONNX Runtime cannot load the model", Exception):
        session = ort.InferenceSession(model, options, [provider], enable_fallback=0)
    if session.get_providers()[0] != provider[0]:
        raise RuntimeFailure("ONNX Runtime cannot start CUDA; see `yolo-deploy doctor`")
    return session


def try_convolution(gpu: int | None = None) -> None:
    """Raise `RuntimeFailure` unless a convolution runs. On a GPU, only that loads cuDNN."""
    session = open_session(ONE_CONVOLUTION, gpu)
    with RuntimeFailure.explaining("ONNX Runtime cannot run a convolution", Exception):
        session.run(None, {"x": np.ones((1, 1, 1, 1), np.float32)})


def profile_session(
    opener: Callable[..., Any], feed: Mapping[str, object], runs: int, *, on_gpu: bool = False
) -> list[LayerSeconds]:
    """Profile a session of its own, since one that profiles is slower in every call."""
    with scratch_folder() as folder, RuntimeFailure.explaining("ONNX Runtime failed", Exception):
        session = opener(profile_to=folder / "profile")
        try:
            for _ in range(runs):
                session.run(None, feed)
        finally:
            file = Path(session.end_profiling())
        return layers_in(json.loads(file.read_bytes()), on_gpu)


def layers_in(events: Iterable[Mapping[str, Any]], on_gpu: bool) -> list[LayerSeconds]:
    """Each run's layers, from the events of a profile.

    On a GPU a node's own event times only its launch, so its kernels count in its place. Only a
    build with CUPTI reports those.
    """
    runs: list[LayerSeconds] = [defaultdict(float)]
    for event in events:
        details = event.get("args", {})
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        # The nodes inside a loop have events of their own.
        elif event["cat"] == ("Kernel" if on_gpu else "Node") and details.get("op_name") != "Loop":
            name = details.get("parent_name") or event["name"]
            runs[-1][name.removesuffix("_kernel_time")] += event["dur"] / 1e6
    return [dict(run) for run in runs if run]


class OnnxRuntimeBackend(Backend):
    """One session on the CPU, which every slot shares."""

    runtime = "onnxruntime"

    def __init__(self, path: Path, metadata: Metadata, settings: RunOptions) -> None:
        super().__init__(path, metadata, settings)
        self._open = partial(
            open_session, path, None, settings.threads, eight_bit_weights=metadata.eight_bit_weights
        )
        self.session = self._open()

    @classmethod
    def probe(cls, package: str) -> str:
        try_convolution()
        return str(require(package).__version__)

    def run(self, images: Sequence[InputImage], thresholds: Thresholds, slot: int) -> Outputs:
        try:
            return Outputs(*self.session.run(OUTPUTS, self.feed(images, thresholds)))
        except Exception as error:  # ONNX Runtime's errors have no common base class
            cause = str(error).strip() or type(error).__name__
            raise RuntimeFailure(f"ONNX Runtime failed: {cause}") from error

    def layer_seconds(
        self, images: Sequence[Pixels], thresholds: Thresholds, slot: int, runs: int
    ) -> list[LayerSeconds]:
        return profile_session(self._open, self.feed(images, thresholds), runs)
