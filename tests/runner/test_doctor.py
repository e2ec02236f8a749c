from importlib.metadata import distributions

import pytest

from yolo_deploy.runner.doctor import examine, problems

CUDA_12 = ["onnxruntime_gpu 1.26.0 nvidia-cudnn-cu12~=9.0", "cuda_bindings 12.9.4"]
CUDA_13 = ["onnxruntime_gpu 1.32.0 nvidia-cudnn-cu13~=9.0", "tensorrt_cu13 11.4.0"]


@pytest.mark.parametrize(
    ("packages", "driver", "expected"),
    [
        (CUDA_13, 13000, []),
        (CUDA_12, 13000, []),
        (CUDA_12, 12020, []),
        (CUDA_13, 12040, ["up to 12.4", "onnxruntime-gpu, tensorrt-cu13", "580", ".[gpu-cu12]"]),
        (CUDA_12, 11080, ["up to 11.8", "535 or later."]),
        ([*CUDA_12, "torch 2.14.1 nvidia-cudnn-cu13==9.24"], 13000, ["CUDA 13 (torch)", "mixed"]),
        ([*CUDA_13, "onnxruntime 1.32.0"], 13000, ["pip uninstall onnxruntime onnxruntime-gpu"]),
    ],
)
def test_each_bad_setup_is_explained(standin, tmp_path, packages, driver, expected):
    for name, version, *requirements in map(str.split, packages):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        fields = [f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
        (folder / "METADATA").write_text("\n".join(fields))
    standin.library.version = driver
    found = problems(distributions(path=[str(tmp_path)]))
    assert len(found) == bool(expected)
    assert all(words in found[0] for words in expected)


@pytest.mark.parametrize("has_cudnn", [True, False])
def test_onnxruntime_works_on_a_gpu_only_with_cudnn(standin_onnxruntime, has_cudnn):
    standin_onnxruntime.has_cudnn = has_cudnn
    works = {(found.runtime, found.device): found.works for found in examine()}
    assert (works["onnxruntime", "cuda"], works["tensorrt", "cuda"]) == (has_cudnn, True)
