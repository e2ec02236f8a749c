"""YOLOv1 from a PyTorch checkpoint to ONNX and TensorRT, behind one Runner.

    with yolo_deploy.load("model.onnx") as runner:
        print(runner.predict("street.jpg"))

`load` opens a model as a `Runner`, whose calls return `Detections`. `frames` reads a video or a
camera, `identify` finds a network's dialect, and `export` makes the `.onnx` and `.engine` files.
`verify` checks such a file, `bench` times models, `evaluate` measures their accuracy, and `compare`
judges a new model against an old one.
"""

from typing import TYPE_CHECKING

from yolo_deploy.errors import CheckError, InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.extras import silence_telemetry

__version__ = "0.3.0"
__all__ = [
    "BUNDLED",
    "Benchmark",
    "CheckError",
    "Detections",
    "Evaluation",
    "Frame",
    "Identified",
    "InputError",
    "ModelComparison",
    "Runner",
    "RuntimeFailure",
    "Source",
    "Stats",
    "Streamed",
    "YoloDeployError",
    "__version__",
    "bench",
    "compare",
    "evaluate",
    "export",
    "find_files",
    "frames",
    "identify",
    "load",
    "read_picture",
    "verify",
]

silence_telemetry()

if TYPE_CHECKING:
    from yolo_deploy import export
    from yolo_deploy.comparing.compare import compare
    from yolo_deploy.comparing.result import ModelComparison
    from yolo_deploy.export.identify import Identified, identify
    from yolo_deploy.export.verify import verify
    from yolo_deploy.images.detections import Detections
    from yolo_deploy.images.find import find_files
    from yolo_deploy.images.read import read_picture
    from yolo_deploy.measure.bench import Benchmark, bench
    from yolo_deploy.measure.evaluation import Evaluation, evaluate
    from yolo_deploy.runner.load import load
    from yolo_deploy.runner.many import Streamed
    from yolo_deploy.runner.runner import Runner
    from yolo_deploy.runner.stats import Stats
    from yolo_deploy.spec.options import BUNDLED
    from yolo_deploy.video.frame import Frame
    from yolo_deploy.video.source import Source, frames
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `yolo-deploy --help` does not wait for NumPy.

        Each import is spelt out, so that PyInstaller finds it.
        """
        match name:
            case "export":
                import yolo_deploy.export as export

                return export
            case "BUNDLED":
                import yolo_deploy.spec.options as module
            case "Detections":
                import yolo_deploy.images.detections as module
            case "Frame":
                import yolo_deploy.video.frame as module
            case "ModelComparison" | "compare":
                import yolo_deploy.comparing.compare as module
            case "Runner" | "load":
                import yolo_deploy.runner.load as module
            case "Stats" | "Streamed":
                import yolo_deploy.runner.runner as module
            case "bench" | "Benchmark":
                import yolo_deploy.measure.bench as module
            case "evaluate" | "Evaluation":
                import yolo_deploy.measure.evaluation as module
            case "find_files":
                import yolo_deploy.images.find as module
            case "frames" | "Source":
                import yolo_deploy.video.source as module
            case "identify" | "Identified":
                import yolo_deploy.export.identify as module
            case "read_picture":
                import yolo_deploy.images.read as module
            case "verify":
                import yolo_deploy.export.verify as module
            case _:
                raise AttributeError(f"module 'yolo_deploy' has no attribute {name!r}")
        return getattr(module, name)


def __dir__() -> list[str]:
    """List the names that are not imported yet too, for `help` and for completion."""
    return sorted({*globals(), *__all__})
