"""The logic of building and running engines, on the stand-in device."""

import gc
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from msgspec import structs

import yolo_deploy
from tests.standin import tensorrt
from tests.standin.tensorrt import SCRATCH_BYTES
from tests.swatches import assert_scene, scene
from yolo_deploy import YoloDeployError
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.tensor_rt import library
from yolo_deploy.export import to_engine
from yolo_deploy.export.engine import build_engine
from yolo_deploy.runner.load import open_model
from yolo_deploy.spec.artifacts import read_metadata, sidecar

pytestmark = pytest.mark.slow


@pytest.fixture
def engine(standin, swatch_onnx, tmp_path):
    to_engine(swatch_onnx, tmp_path / "m.engine")
    return tmp_path / "m.engine"


def edit_sidecar(engine, **changes):
    sidecar(engine).write_text(json.dumps(json.loads(sidecar(engine).read_text()) | changes))


def test_tensorrt_is_preferred_and_the_engine_is_checked(engine):
    record = json.loads(sidecar(engine).read_text())
    assert (record["engine"]["builder"], record["engine"]["gpu"]) == (
        "tensorrt",
        "Stand-in (SM 8.6)",
    )
    assert (record["parity"]["runtime"], record["parity"]["precision"]) == ("tensorrt", "fp16")


def test_the_first_call_is_one_launch_and_no_allocation(standin, engine):
    with yolo_deploy.load(engine) as runner:
        standin.calls.clear()
        runner.predict(scene(0))
        runner.predict_batch([scene(0)] * 3)
        assert standin.calls[:3] == ["use 0", "upload", "launch"]
        assert "allocate" not in standin.calls
        assert standin.calls.count("launch") == 2


def test_thresholds_are_uploaded_only_when_they_change(standin, engine):
    calls, uploads = [(3, 0.7, 2), (1, 0.7, 2), (3, 0.7, 2), (1, 0.25, 3), (2, 0.25, 3)], []
    with yolo_deploy.load(engine, concurrency=1) as runner:
        for count, conf, boxes in calls:
            standin.calls.clear()
            results = runner.predict_batch([scene(2)] * count, conf)
            assert [len(found) for found in results] == [boxes] * count
            uploads.append(standin.calls.count("upload") - count)
    assert uploads == [1, 0, 0, 1, 1]


def test_a_profile_that_is_refused_is_an_error_with_the_log(
    standin, swatch_onnx, tmp_path, monkeypatch
):
    def refuse(context, profile_index, stream_handle):
        library("tensorrt").logger.log(tensorrt.ILogger.Severity.ERROR, "The profile is in use.")
        raise RuntimeError("Error in set optimization profile async.")

    to_engine(swatch_onnx, tmp_path / "m.engine", throughput=True)
    monkeypatch.setattr(tensorrt.IExecutionContext, "set_optimization_profile_async", refuse)
    with pytest.raises(YoloDeployError, match="cannot choose a profile: The profile is in use"):
        yolo_deploy.load(tmp_path / "m.engine")


def test_a_second_gpu_leaves_the_callers_device_alone(standin, engine):
    with yolo_deploy.load(engine, device="cuda:1") as runner:
        assert_scene(runner.predict(scene(2)), 2)
        assert {resource.device for resource in standin.live.values()} == {1}
        assert standin.device == 0
        standin.calls.clear()
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(runner.predict, scene(2)).result()
        assert standin.calls == ["use 1", "upload", "launch"]
    with pytest.raises(YoloDeployError, match="cuda:2 is not available"):
        yolo_deploy.load(engine, device="cuda:2")


@pytest.mark.parametrize("allocations", [0, 1, 4, 7])
def test_a_load_that_runs_out_of_memory_frees_what_it_took(standin, engine, allocations):
    standin.allocations_left = allocations
    with pytest.raises(YoloDeployError, match="out of memory"):
        yolo_deploy.load(engine)
    assert standin.live == {}


def test_a_forgotten_runner_is_freed(standin, engine):
    runner = yolo_deploy.load(engine)
    assert standin.live
    del runner
    gc.collect()
    assert standin.live == {}


def test_an_incompatible_engine_says_what_it_was_built_for(engine):
    sys.modules["tensorrt"].__version__ = "11.0.0"
    with pytest.raises(YoloDeployError, match=r"(?s)Version tag.*10\.3\.0 for Stand-in.*export"):
        yolo_deploy.load(engine)


@pytest.mark.parametrize("kept", [0, 100])
def test_a_cut_engine_says_how_to_rebuild(engine, kept):
    engine.write_bytes(engine.read_bytes()[:kept])
    with pytest.raises(YoloDeployError, match=r"does not match its sidecar.*Rebuild"):
        yolo_deploy.load(engine)


@pytest.mark.parametrize(
    ("change", "message"), [({"max_det": 3}, "do not match"), ({"max_batch": 16}, "batch of 16")]
)
def test_an_edited_sidecar_is_refused(engine, change, message):
    edit_sidecar(engine, **change)
    with pytest.raises(YoloDeployError, match=message):
        yolo_deploy.load(engine)


def test_verify_records_itself(cli, engine, swatch_onnx):
    edit_sidecar(engine, parity=None)
    with pytest.warns(UserWarning, match="never been verified"):
        yolo_deploy.load(engine).close()
    cli("verify", engine, "--against", swatch_onnx, "--tolerance", 2)
    assert json.loads(sidecar(engine).read_text())["parity"]["tolerance"] == 2


def test_the_timing_cache_is_reused_and_a_bad_one_replaced(engine, swatch_onnx, tmp_path):
    to_engine(swatch_onnx, engine)
    assert sys.modules["tensorrt"].state.caches == [b"", b"timing;"]
    (cache,) = (tmp_path / "cache").rglob("timing*")
    cache.write_bytes(b"damaged")
    to_engine(swatch_onnx, engine)
    assert cache.read_bytes() == b"timing;"


@pytest.mark.parametrize(
    ("builder", "reason"), [("tensorrt", "A layer synchronises"), ("tensorrt-rtx", "cannot be")]
)
def test_a_failed_capture_runs_without_a_graph_and_says_why(
    standin, swatch_onnx, tmp_path, builder, reason
):
    to_engine(swatch_onnx, tmp_path / "m.engine", builder=builder)
    library(builder).api.state.capturable = False
    standin.calls.clear()
    with pytest.warns(UserWarning, match=f"without a CUDA graph.*{reason}") as caught:
        runner = yolo_deploy.load(tmp_path / "m.engine")
    with runner:
        assert_scene(runner.predict(scene(2)), 2)
    assert len(caught) == 1
    assert "launch" not in standin.calls


def test_a_slots_contexts_share_one_block_of_scratch_memory(standin, engine):
    with yolo_deploy.load(engine, concurrency=3):
        assert sum(block.size == SCRATCH_BYTES for block in standin.live.values()) == 3


@pytest.mark.parametrize(("throughput", "tuned_for"), [(False, [1, 1, 1, 1]), (True, [1, 1, 8, 8])])
def test_each_batch_runs_in_the_nearest_profile(
    standin, swatch_onnx, tmp_path, throughput, tuned_for
):
    trt, plan, metadata = library("tensorrt"), tmp_path / "m.engine", read_metadata(swatch_onnx)
    record = build_engine(trt, swatch_onnx, plan, metadata, level=5, throughput=throughput)
    assert trt.api.state.configs[0].builder_optimization_level == 5
    with open_model(plan, structs.replace(metadata, engine=record), RunOptions()) as runner:
        trt.api.state.runs.clear()
        for count in (1, 2, 3, 8):
            assert_scene(runner.predict_batch([scene(count)] * count)[-1], count)
    assert trt.api.state.runs == list(zip([1, 2, 4, 8], tuned_for, strict=True))


@pytest.mark.parametrize("architecture", [(7, 5), (12, 0)])
def test_rtx_builds_for_the_gpu_at_hand(standin, swatch_onnx, tmp_path, architecture):
    standin.library.architecture = architecture
    metadata = to_engine(swatch_onnx, tmp_path / "m.engine", builder="tensorrt-rtx")
    assert metadata.engine.gpu == "SM {}.{}".format(*architecture)
    assert metadata.parity.runtime == "tensorrt"


def test_an_rtx_engine_is_unverified_on_a_gpu_that_it_does_not_support(
    standin, swatch_onnx, tmp_path
):
    standin.library.architecture = (9, 0)
    metadata = to_engine(swatch_onnx, tmp_path / "m.engine", builder="tensorrt-rtx")
    assert (metadata.engine.gpu, metadata.parity) == (None, None)


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (tensorrt.OnnxParser, "parse_from_file"),
        (tensorrt.Builder, "build_serialized_network"),
        (tensorrt.Runtime, "deserialize_cuda_engine"),
        (tensorrt.ICudaEngine, "create_execution_context"),
    ],
)
def test_ctrl_c_inside_tensorrt_is_not_lost(
    standin, swatch_onnx, tmp_path, monkeypatch, owner, step
):
    real = getattr(owner, step)

    def interrupted(*arguments):
        with suppress(BaseException):  # as TensorRT does around its logger
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(owner, step, interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        to_engine(swatch_onnx, tmp_path / "m.engine")
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert not (tmp_path / "m.engine").exists()


def test_fixed_thresholds_need_no_second_input(standin, export_swatches, tmp_path):
    to_engine(export_swatches(fixed_thresholds=(0.7, 0.5)), tmp_path / "m.engine")
    with yolo_deploy.load(tmp_path / "m.engine") as runner:
        assert len(runner.predict(scene(2))) == len(runner.predict(scene(2), conf=0.7)) == 2
        with pytest.raises(YoloDeployError, match=r"fixed at conf 0\.7"):
            runner.predict(scene(2), conf=0.25)
