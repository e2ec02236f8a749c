"""YOLOv1 from a PyTorch checkpoint to ONNX and TensorRT, behind one Runner.

    with yolo_deploy.load("model.onnx") as runner:
        print(runner.predict("street.jpg"))

`load` opens a model as a `Runner`, whose calls return `Detections`. `frames` reads a video or a
camera, `identify` finds a network's dialect, and `export` makes the `.onnx` and `.engine` files.
"""

from typing import TYPE_CHECKING

from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.extras import silence_telemetry

__version__ = "0.2.0"
__all__ = [
    "BUNDLED",
    "Detections",
    "Frame",
    "Identified",
    "InputError",
    "Runner",
    "RuntimeFailure",
    "YoloDeployError",
    "__version__",
    "export",
    "find_files",
    "frames",
    "identify",
    "load",
    "read_picture",
]

silence_telemetry()

if TYPE_CHECKING:
    from yolo_deploy import export
    from yolo_deploy.export.identify import Identified, identify
    from yolo_deploy.images.detections import Detections
    from yolo_deploy.images.find import find_files
    from yolo_deploy.images.read import read_picture
    from yolo_deploy.runner.load import load
    from yolo_deploy.runner.runner import Runner
    from yolo_deploy.spec.options import BUNDLED
    from yolo_deploy.video.frame import Frame
    from yolo_deploy.video.open import frames
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `yolo-deploy --help` does not wait for NumPy.

        Each import is spelt out, so that PyInstaller finds it.
        """
        match name:
            case "BUNDLED":
                from yolo_deploy.spec.options import BUNDLED

                return BUNDLED
            case "Detections":
                from yolo_deploy.images.detections import Detections

                return Detections
            case "Frame":
                from yolo_deploy.video.frame import Frame

                return Frame
            case "Identified":
                from yolo_deploy.export.identify import Identified

                return Identified
            case "Runner":
                from yolo_deploy.runner.runner import Runner

                return Runner
            case "export":
                import yolo_deploy.export as export

                return export
            case "find_files":
                from yolo_deploy.images.find import find_files

                return find_files
            case "frames":
                from yolo_deploy.video.open import frames

                return frames
            case "identify":
                from yolo_deploy.export.identify import identify

                return identify
            case "load":
                from yolo_deploy.runner.load import load

                return load
            case "read_picture":
                from yolo_deploy.images.read import read_picture

                return read_picture
        raise AttributeError(f"module 'yolo_deploy' has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the names that are not imported yet too, for `help` and for completion."""
    return sorted({*globals(), *__all__})
