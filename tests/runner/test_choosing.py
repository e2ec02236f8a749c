import sys

import pytest
from msgspec import structs

from yolo_deploy import RuntimeFailure
from yolo_deploy.backends import open_vino, table
from yolo_deploy.runner.choosing import Request, choose
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Tuning


@pytest.fixture
def chosen(swatch_onnx, monkeypatch):
    """How a file that was tuned so runs on a CPU with BF16."""
    monkeypatch.setattr(open_vino, "has_bf16", lambda: True)

    def chosen(tuned, runtime=None, device=None, precision=None):
        way = dict(zip(("runtime", "device", "precision"), tuned.split(), strict=True))
        tuning = Tuning(**way, source="", machine="another", batch=1, threads=None, passes=())
        metadata = structs.replace(read_metadata(swatch_onnx), tuning=tuning)
        request = Request(runtime, device, precision, None, 1)
        choice = choose("m.onnx", FileKind.ONNX, metadata, request)
        return f"{choice.row.runtime} {choice.device} {choice.precision}"

    return chosen


def test_the_tuning_is_followed_and_arguments_win(chosen, standin_onnxruntime):
    tuned = "openvino cpu bf16"
    assert chosen(tuned) == tuned
    assert chosen(tuned, precision="fp32") == "openvino cpu fp32"
    assert chosen(tuned, runtime="onnxruntime") == "onnxruntime cpu fp32"
    assert chosen(tuned, device="cuda") == "onnxruntime cuda fp32"
    assert chosen("onnxruntime cuda:1 fp32") == "onnxruntime cuda:1 fp32"
    assert chosen("onnxruntime cuda:5 fp32") == "onnxruntime cuda fp32"


def test_what_this_machine_lacks_is_left_out(chosen, standin, monkeypatch):
    standin.library.status = 100
    assert chosen("onnxruntime cuda fp32") == "onnxruntime cpu fp32"
    assert chosen("a-later-runtime npu fp4") == "onnxruntime cpu fp32"
    monkeypatch.setattr(open_vino, "has_bf16", lambda: False)
    assert chosen("openvino cpu bf16") == "openvino cpu fp32"
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert chosen("openvino cpu bf16") == "onnxruntime cpu fp32"
    with pytest.raises(RuntimeFailure, match=r"\.\[openvino\]"):
        chosen("openvino cpu bf16", runtime="openvino")


def test_a_package_that_fails_to_import_is_not_passed_over(chosen, standin, monkeypatch, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('libcudart.so.13 is missing')")
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeFailure, match=r'(?s)libcudart.*device="cpu"'):
        chosen("onnxruntime cuda fp32")


def test_usable_rows_come_with_the_default_first(swatch_onnx, standin_onnxruntime):
    rows = table.usable(FileKind.ONNX, read_metadata(swatch_onnx))
    assert [f"{row.runtime} {row.device}" for row in rows] == [
        "onnxruntime cuda",
        "onnxruntime cpu",
        "openvino cpu",
    ]
