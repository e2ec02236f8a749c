from pathlib import Path
from typing import Any

from yolo_deploy.export.options import ExportOptions
from yolo_deploy.export.source import Source
from yolo_deploy.spec.metadata import Metadata


def export(source: Source, output: Path, options: dict[str, Any]) -> Metadata:  # SHIM-BY-HAND
    from yolo_deploy.export import build

    return build.export(source, output, ExportOptions(**options))
