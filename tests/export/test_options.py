import pytest

from yolo_deploy import InputError
from yolo_deploy.export import optimize, to_engine, to_onnx
from yolo_deploy.export.options import ExportOptions

CALLS = {
    "to_onnx": lambda **options: to_onnx(None, "m.onnx", dialect="darknet", **options),
    "to_engine": lambda **options: to_engine("missing.onnx", "m.engine", **options),
    "optimize": lambda **options: optimize("missing.onnx", "m.onnx", **options),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_unknown_keyword_is_a_type_error(name):
    with pytest.raises(TypeError, match="max_dets"):
        CALLS[name](max_dets=3)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_det": 0}, "`max_det` must be a whole number of at least 1, not 0"),
        ({"max_batch": 2.5}, "`max_batch` must be a whole number"),
        ({"max_batch": 2000}, "`max_batch` can be at most 1024"),
        ({"builder": "trt"}, "`builder` must be tensorrt or tensorrt-rtx, not 'trt'"),
        ({"tolerance": 0}, "`tolerance` must be a positive number"),
        ({"source_size": (640, 0)}, "`source_size`: a size is"),
    ],
)
def test_a_bad_value_is_named_as_a_keyword_before_the_model_is_opened(name, options, message):
    with pytest.raises(InputError, match=message):
        CALLS[name](**options)


@pytest.mark.parametrize(
    ("given", "size"),
    [(640, (640, 640)), ("640", (640, 640)), ("640x480", (640, 480)), ([640, 480], (640, 480))],
)
def test_source_size_takes_the_forms_of_imgsz(given, size):
    assert ExportOptions(source_size=given).frame_size() == size
