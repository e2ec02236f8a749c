import importlib.util
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient import grpc
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import yolo_deploy
from yolo_deploy.export.triton import serve_command, write_repository

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.mark.parametrize(
    ("file", "backend", "stored"),
    [("swatches.onnx", "onnxruntime", "model.onnx"), ("standin.engine", "tensorrt", "model.plan")],
)
def test_a_config_fits_tritons_schema_and_the_graphs_tensors(tmp_path, file, backend, stored):
    folder = write_repository(FORMAT_1 / file, tmp_path)
    config = text_format.Parse(
        (folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig()
    )
    assert (config.name, config.backend, config.max_batch_size) == (folder.name, backend, 8)
    assert config.HasField("dynamic_batching")
    assert not config.optimization.HasField("cuda")
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    settings = {each.name: dict(each.parameters) for each in accelerators}
    assert settings == ({"cuda": {"use_tf32": "0"}} if backend == "onnxruntime" else {})
    assert (folder / "1" / stored).read_bytes() == (FORMAT_1 / file).read_bytes()
    assert (folder / config.output[3].label_filename).read_text().split() == [
        "red",
        "green",
        "blue",
    ]

    graph = onnx.load(FORMAT_1 / "swatches.onnx").graph  # the engine was built from it
    for declared, port in zip(
        [*config.input, *config.output], [*graph.input, *graph.output], strict=True
    ):
        kind = port.type.tensor_type
        dtype = np_to_triton_dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        assert (declared.name, model_config_pb2.DataType.Name(declared.data_type)) == (
            port.name,
            f"TYPE_{dtype}",
        )
        assert list(declared.dims) == [side.dim_value for side in kind.shape.dim[1:]]


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    write_repository(model, folder / "repository", "python", "yolo")
    released = write_repository(model, folder / "repository", "python", "released")
    shutil.copyfile(FORMAT_1 / "triton_model.py", released / "1" / "model.py")
    home = Path(importlib.util.find_spec("pytriton").origin).with_name("tritonserver")
    backends = shutil.copytree(home / "backends", folder / "backends")
    stubs = home / "python_backend_stubs" / "{}.{}".format(*sys.version_info)
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
    program, *flags = serve_command(folder / "repository")
    command = [home / "bin" / program, *flags, f"--backend-directory={backends}"]
    libraries = Path(sys.base_prefix, "lib"), home / "lib", home.parents[1] / "nvidia_pytriton.libs"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
    with subprocess.Popen(command, env=environment) as server:
        try:
            yield connect(server)
        finally:
            server.terminate()


def connect(server):
    """Triton says that it is ready on its first port while it is still opening the other two."""
    for _ in range(240):
        assert server.poll() is None, "Triton stopped"
        with suppress(InferenceServerException):
            client = grpc.InferenceServerClient("127.0.0.1:8001")
            if len(listening()) >= 3 and client.is_server_ready():
                return client
        time.sleep(0.5)
    pytest.fail("Triton did not start")


def listening():
    sockets = subprocess.check_output(["ss", "--tcp", "--listening", "-nH"], text=True)
    addresses = {line.split()[3] for line in sockets.splitlines()}
    return {address.replace("[::ffff:127.0.0.1]", "127.0.0.1") for address in addresses}


def ask(client, files, thresholds=None, name="yolo"):
    inputs = [grpc.InferInput("image", [len(files), 1], "BYTES")]
    inputs[0].set_data_from_numpy(np.array([[file] for file in files], object))
    if thresholds:
        inputs.append(grpc.InferInput("thresholds", [len(files), 2], "FP32"))
        inputs[1].set_data_from_numpy(np.float32(thresholds))
    return client.infer(name, inputs)


def assert_answer(answer, row, found):
    assert answer.as_numpy("num_detections")[row, 0] == len(found) > 0
    used = row, slice(len(found))
    np.testing.assert_allclose(answer.as_numpy("detection_boxes")[used], found.xyxy, atol=1e-2)
    np.testing.assert_allclose(
        answer.as_numpy("detection_scores")[used], found.confidence, atol=1e-5
    )
    assert answer.as_numpy("detection_classes")[used].tolist() == found.class_id.tolist()
    assert [
        name.decode() for name in answer.as_numpy("detection_names")[used]
    ] == found.class_name.tolist()


@pytest.mark.usefixtures("client")
def test_the_printed_command_listens_on_loopback_alone():
    assert listening() == {"127.0.0.1:8000", "127.0.0.1:8001", "127.0.0.1:8002"}


def test_answers_equal_the_runners_and_requests_are_batched(client, model, images):
    runner = yolo_deploy.load(model)

    def work(index):
        if index % 10 == 9:  # a bad request must not spoil the batch that it lands in
            with pytest.raises(InferenceServerException, match="not an image") as refusal:
                ask(client, [b"junk"], [(0.05, 0.5)])
            assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
        return ask(client, [images[index].read_bytes()], [(0.05, 0.5)])

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(work, range(len(images))))
    for image, answer in zip(images, answers, strict=True):
        assert_answer(answer, 0, runner.predict(image, 0.05, 0.5))
    (statistics,) = client.get_inference_statistics("yolo").model_stats
    print(f"{statistics.inference_count} images in {statistics.execution_count} executions")
    assert statistics.execution_count <= len(images) / 2


@pytest.mark.parametrize("name", ["yolo", "released"])
def test_one_request_may_hold_several_images_and_thresholds(client, model, images, name):
    runner, files = yolo_deploy.load(model), [image.read_bytes() for image in images[:2]]
    for thresholds in (None, [(0.01, 0.9), (0.1, 0.3)]):
        answer = ask(client, files, thresholds, name)
        for row, file in enumerate(files):
            assert_answer(
                answer, row, runner.predict(file, *(thresholds[row] if thresholds else ()))
            )
