import pytest

import yolo_deploy
from yolo_deploy.graph.limits import check_limits
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect, Size, Spec


def large_spec(candidates, grid, classes):
    dialect = Dialect(name="large", candidates=candidates)
    return Spec(dialect=dialect, names=tuple(map(str, range(classes))), grid=grid, size=Size(8, 8))


@pytest.mark.parametrize(
    ("spec", "max_det", "kind", "message"),
    [
        (large_spec("every-box", 46, 2), 100, FileKind.ONNX, "4232 boxes.*at most 4096"),
        (large_spec("best-box", 65, 2), 100, FileKind.ONNX, "4225 boxes"),
        (large_spec("every-box", 44, 2), 100, FileKind.ENGINE, "engine can rank at most 3840"),
        (large_spec("every-class", 40, 80), 100, FileKind.ONNX, "`max_det=64` or less"),
        (large_spec("every-class", 10, 20), 4000, FileKind.ENGINE, "`max_det=3840` or less"),
    ],
)
def test_past_a_limit_the_error_says_what_to_change(spec, max_det, kind, message):
    with pytest.raises(yolo_deploy.InputError, match=message):
        check_limits(Metadata(spec=spec, max_det=max_det), kind)
