import sys

from yolo_deploy.runner.doctor import gpu_names


def test_doctor(cli):
    report = {(r["runtime"], r["device"]): r for r in cli("doctor", "--json").json["runtimes"]}
    assert all(report[runtime, "cpu"]["works"] for runtime in ("torch", "onnxruntime", "openvino"))
    if not gpu_names():
        assert not any(row["works"] for (_, device), row in report.items() if device == "cuda")
        assert "pip install" not in cli("doctor").out


def test_with_a_gpu_doctor_names_the_extra_to_install(cli, standin, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert 'pip install ".[gpu]"' in cli("doctor").out
