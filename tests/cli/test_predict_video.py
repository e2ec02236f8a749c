"""`predict` on videos and live sources, and the copies that it saves."""

import json
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.clips import Camera, film, picture
from tests.helpers import DATA, ROOT
from tests.swatches import NAMES, lit_cells
from yolo_deploy.video.open import open_video
from yolo_deploy.video.write import write_video

pytestmark = pytest.mark.slow

MODEL = DATA / "format-1" / "swatches.onnx"
UNEVEN = [0, 33, 70, 400, 410, 450, 1200, 1230, 1260, 1900, 1933]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def start(*arguments, **how):
    command = [sys.executable, "-m", "yolo_deploy", "predict", MODEL, *arguments, "--threads=1"]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **how
    )


def shown(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def test_each_frame_has_its_boxes_its_time_and_its_labels(cli):
    film("vidéo.mkv", UNEVEN)
    lines = cli("predict", MODEL, "vidéo.mkv", "--json", "--conf=0.4", "--save-txt=labels").lines
    assert [(line["frame"], line["time"]) for line in lines] == [
        (n, time / 1000) for n, time in enumerate(UNEVEN)
    ]
    for seed, line in enumerate(lines):
        colours = [colour for _, _, colour, _ in lit_cells(seed)]
        assert line["class_name"] == [NAMES[colour] for colour in colours]
        assert line["labels"] == f"labels/vidéo/{seed:06}.txt"
        assert np.loadtxt(line["labels"], ndmin=2)[:, 0].tolist() == colours


@pytest.mark.parametrize(("name", "sound_codec"), [("a.mkv", "pcm_s16le"), ("a.mts", "ac3")])
def test_the_copy_is_h264_with_the_timing_and_sound_of_its_source(cli, name, sound_codec):
    film(name, UNEVEN, sound=(0.5, 2.5), sound_codec=sound_codec)
    cli("predict", MODEL, name, "--save", "out")
    np.testing.assert_allclose([frame.time * 1000 for frame in shown("out/a.mp4")], UNEVEN, atol=1)
    with av.open("out/a.mp4") as copy:
        video, audio = copy.streams
        assert (video.codec.name, video.pix_fmt, audio.codec.name) == ("h264", "yuv420p", "aac")
        assert float(video.duration * video.time_base) == pytest.approx(1.97, abs=0.05)
        samples = np.hstack([piece.to_ndarray()[0] for piece in copy.decode(audio)])
    loud = np.flatnonzero(np.abs(samples) > 0.1) / 48_000
    np.testing.assert_allclose(loud[[0, -1]], [0.5, 2.5], atol=0.03)
    assert np.abs(np.fft.rfft(samples[48_000:96_000])).argmax() == 440


def test_the_copy_is_upright_and_keeps_odd_sizes_colours_and_wide_pixels(cli):
    def prepare(video):
        video.pix_fmt, video.codec_context.sample_aspect_ratio = "yuv444p", Fraction(4, 3)

    plain = np.full((33, 65, 3), (200, 60, 30), np.uint8)
    data = bytearray(
        film(Path("a.mp4"), [0, 40], draw=lambda _: plain, prepare=prepare).read_bytes()
    )
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = (np.array([0, 1, 0, -1, 0]) << 16).astype(">i4").tobytes()
    Path("a.mp4").write_bytes(data)
    cli("predict", MODEL, "a.mp4", "--save", "out", "--classes", "blue")
    first, _ = shown("out/a.mp4")
    assert (first.width, first.height, first.rotation) == (34, 66, 0)
    np.testing.assert_allclose(first.to_ndarray(format="rgb24")[9, 9], (200, 60, 30), atol=5)
    with av.open("out/a.mp4") as copy:
        assert copy.streams.video[0].sample_aspect_ratio == Fraction(3, 4)


def test_the_copy_of_an_animation_keeps_its_timing(cli):
    first, *rest = (Image.fromarray(picture(seed)) for seed in range(3))
    first.save("a.gif", save_all=True, append_images=rest, duration=[100, 300, 50])
    cli("predict", MODEL, "a.gif", "--save", "out")
    assert [frame.time for frame in shown("out/a.mp4")] == [0, 0.1, 0.4]


def test_a_cut_video_fails_and_its_copy_holds_what_was_reported(cli):
    whole = film(Path("a.mkv")).read_bytes()
    Path("a.mkv").write_bytes(whole[: len(whole) * 2 // 3])
    lines = cli("predict", MODEL, "a.mkv", "--json", "--save", "out", fails="ends after").lines
    assert len(shown("out/a.mp4")) == len(lines) > 0


def test_a_full_disk_leaves_no_copy():
    film("a.mp4")
    limit = (resource.RLIMIT_FSIZE, (4000, 4000))
    process = start("a.mp4", "--save", "out", preexec_fn=lambda: resource.setrlimit(*limit))
    said = process.communicate()[1]
    assert f"cannot write to {tempfile.gettempdir()}" in said
    assert "a.mp4: File too large" in said
    assert process.returncode == 1
    assert list(Path("out").iterdir()) == []


def test_a_closed_stdout_is_a_quiet_stop():
    film("a.mp4", range(0, 40_000, 40))  # more lines than a pipe holds
    with start("a.mp4", "--json", "--save", "out") as process:
        process.stdout.readline()
        process.stdout.close()
        assert "rror" not in process.stderr.read()
    assert list(Path("out").iterdir()) == []


@pytest.mark.parametrize(
    ("scheme", "ending", "status"),
    [("rtsp", signal.SIGINT, 0), ("http", signal.SIGTERM, 143), ("http", signal.SIGKILL, -9)],
)
def test_a_live_copy_plays_however_the_command_ends(scheme, ending, status):
    with closing(Camera()) as camera:
        url = f"{scheme}://admin:s3cret@{camera.address}/live?password=s3cret"
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job may ignore it
        process = start(url, "--json", "--save", "out", preexec_fn=heed_ctrl_c)
        try:
            lines = [json.loads(process.stdout.readline())]
            while lines[-1]["time"] < lines[0]["time"] + 1.5:
                lines.append(json.loads(process.stdout.readline()))
        finally:
            process.send_signal(ending)
            printed = "".join(process.communicate(timeout=30))
    assert process.returncode == status, printed
    assert "s3cret" not in printed + str(lines)
    assert lines[0]["source"] == f"{scheme}://{camera.address}/live"
    times = [frame.time for frame in shown(lines[0]["saved"])]
    kept = 1 if ending == signal.SIGKILL else len(lines)
    np.testing.assert_allclose(times[:kept], [line["time"] for line in lines[:kept]], atol=2e-3)


def test_a_live_copy_grows_although_the_sound_that_was_announced_never_comes():
    video = open_video(film("a.mkv", range(0, 6000, 200)))
    video.live = video.has_sound = True
    with write_video(Path("copy.mp4"), video) as writer:
        for frame in video.frames():
            writer.add_picture(np.asarray(frame), frame)
        assert shown("copy.mp4")[-1].time > 2
    assert len(shown("copy.mp4")) == 30


def test_several_live_sources_run_at_once_after_the_files_and_outlive_a_failure():
    film("a.mp4", [0])
    with closing(Camera()) as camera:
        live, lost = f"http://{camera.address}/live", f"http://{camera.address}/none"
        sources = f"{live}?channel=1", "a.mp4", lost, f"{live}?channel=2"
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with start(*sources, "--json", "--save", "out", preexec_fn=heed_ctrl_c) as process:
            try:
                lines = [json.loads(process.stdout.readline()) for _ in range(40)]
                process.send_signal(signal.SIGINT)
                _, messages = process.communicate(timeout=30)
            finally:
                process.kill()
    assert lines[0]["source"] == "a.mp4"
    copies = {line["source"]: line["saved"] for line in lines[1:]}
    assert set(copies) == {live, f"{live} #2"}
    assert all(shown(copy) for copy in copies.values())
    assert len(set(copies.values())) == 2
    assert (process.returncode, messages.count("error:")) == (1, 1)


def test_without_pyav_a_video_names_the_extra(cli, monkeypatch):
    film("a.mp4", [0])
    monkeypatch.setitem(sys.modules, "av", None)
    cli("predict", MODEL, "a.mp4", fails="[video]")
