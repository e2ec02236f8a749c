from yolo_deploy.runner.doctor import gpu_names


def test_doctor(cli):
    report = {(r["runtime"], r["device"]): r for r in cli("doctor", "--json").json["runtimes"]}
    assert all(report[runtime, "cpu"]["works"] for runtime in ("torch", "onnxruntime", "openvino"))
    if not gpu_names():
        assert not any(row["works"] for (_, device), row in report.items() if device == "cuda")
        assert 'pip install ".[gpu]"' in cli("doctor").out
