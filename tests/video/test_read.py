import os
import pickle
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageSequence, features

from tests.clips import film, picture
from yolo_deploy import InputError, frames, read_picture

UNEVEN = [0, 33, 70, 400, 410, 450, 1200, 1230, 1260, 1900, 1933]
CONTAINERS = {
    "a.mp4": {"muxer": {"movflags": "faststart"}},
    "a.3gp": {"codec": "mpeg4", "muxer": {"movflags": "faststart"}},
    "a.mkv": {},
    "a.webm": {"codec": "libvpx", "sound_codec": "libopus"},
    "a.avi": {"sound_codec": "pcm_s16le"},
    "a.MTS": {"sound_codec": "ac3"},
    "a.flv": {},
    "a.wmv": {"codec": "wmv2", "sound_codec": "mp2"},
}


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 64, 3), np.uint8)


def times_in(path):
    times = np.array([frame.time for frame in frames(path)])
    return times - times[0]


def assert_shows(frame, expected, mean_error=4):
    assert frame.shape == expected.shape
    assert np.abs(frame.astype(int) - expected).mean() < mean_error


def test_frames_are_rgb_arrays_that_know_their_place(tmp_path):
    read = list(frames(film(tmp_path / "a.mp4", range(0, 200, 40))))
    assert [(frame.number, round(frame.time, 3)) for frame in read] == [
        (n, n * 40 / 1000) for n in range(5)
    ]
    for seed, frame in enumerate(read):
        assert_shows(frame, picture(seed), 2)
    assert read[3][:9].copy().number == 3
    assert type(read[3].max()) is np.uint8
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(read[3])), read[3])


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_clip_whose_sound_goes_on_is_whole(tmp_path, name):
    path = film(tmp_path / name, range(0, 1000, 40), sound=(0, 2), **CONTAINERS[name])
    np.testing.assert_allclose(times_in(path), np.arange(25) * 0.04, atol=2e-3)


@pytest.mark.parametrize("name", sorted(CONTAINERS.keys() - {"a.avi"}))
def test_a_clip_with_a_variable_rate_is_whole(tmp_path, name):
    path = film(tmp_path / name, UNEVEN, **CONTAINERS[name])
    np.testing.assert_allclose(times_in(path) * 1000, UNEVEN, atol=1)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("b_frames", ["0", "3"])
def test_a_clip_with_a_long_last_frame_is_whole(tmp_path, name, b_frames):
    encoder = {"bf": b_frames, "b_strategy": "0", "sc_threshold": "0"}
    film(tmp_path / "even.mp4", range(0, 360, 40), encoder=encoder)
    with av.open(tmp_path / "even.mp4") as even, av.open(tmp_path / name, "w") as held:
        stream = held.add_stream_from_template(even.streams.video[0])
        packets = [packet for packet in even.demux() if packet.size]
        packets[-1].duration *= 100
        for packet in packets:
            packet.stream = stream
            held.mux(packet)
    assert len(list(frames(tmp_path / name))) == 9


def test_a_clip_that_was_trimmed_by_an_edit_list_is_whole(tmp_path):
    data = bytearray(film(path := tmp_path / "a.mp4", codec="mpeg4").read_bytes())
    at = data.index(b"elst") + 12
    (length,) = struct.unpack_from(">I", data, at)
    (scale,) = struct.unpack_from(">I", data, data.index(b"mdhd") + 16)
    struct.pack_into(">II", data, at, length * 20 // 50, scale * 30 // 25)
    path.write_bytes(data)
    first, *rest = frames(path)
    assert (first.time, len(rest)) == (0, 19)
    assert_shows(first, picture(30))


def test_a_fragmented_clip_with_reordered_frames_is_whole(tmp_path):
    path = film(tmp_path / "a.mp4", muxer={"movflags": "dash"}, encoder={"bf": "3"})
    assert len(list(frames(path))) == 50


def test_an_avi_that_was_written_to_a_pipe_is_whole(tmp_path):
    path = film(tmp_path / "a.avi", codec="mpeg4", muxer={"seekable": "0"})
    assert path.read_bytes()[4:8] == b"\xff" * 4
    assert len(list(frames(path))) == 50


def test_joined_recordings_with_sound_are_whole(tmp_path):
    whole = film(path := tmp_path / "a.ts", sound=(0, 2)).read_bytes()
    path.write_bytes(whole * 2)
    assert len(list(frames(path))) == 100


def test_a_broadcast_may_start_between_key_frames_and_start_its_clock_again(tmp_path):
    key_frames = {"g": "10", "sc_threshold": "0"}
    whole = film(path := tmp_path / "a.ts", draw=noise, encoder=key_frames).read_bytes()
    path.write_bytes(whole[len(whole) // 188 // 2 * 188 :])
    assert len(times_in(path)) == 20
    path.write_bytes(whole * 2)
    np.testing.assert_allclose(times_in(path), np.arange(100) * 0.04, atol=1e-3)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_cut_file_gives_its_frames_and_then_an_error(tmp_path, name):
    whole = film(path := tmp_path / name, draw=noise, **CONTAINERS[name]).read_bytes()
    with av.open(path) as container:  # a broadcast that ends between two frames is whole
        middles = [x.pos + x.size // 2 for x in container.demux(video=0) if x.size and x.pos]
    for share in (0.4, 0.7, 0.8 if name == "a.wmv" else 0.95):  # a WMV ends in padding
        path.write_bytes(whole[: middles[int(len(middles) * share)]])
        read = []
        with pytest.raises(InputError, match=f"{name} is damaged"):
            read.extend(frames(path))
        assert 0 < len(read) <= 50


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_long_pause_does_not_hide_a_cut_that_upsets_no_decoder(tmp_path, name):
    times = [0, *range(8000, 9000, 40)]
    path = film(tmp_path / name, times, sound=(0, 9), encoder={"bf": "0"}, **CONTAINERS[name])
    assert len(list(frames(path))) == 26
    with av.open(path) as container:
        in_the_sound = list(container.demux(audio=0))[-20].pos + 5
    path.write_bytes(path.read_bytes()[:in_the_sound])
    with pytest.raises(InputError, match="is damaged"):
        list(frames(path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_what_a_camera_appends_is_no_damage(tmp_path, name):
    path = film(tmp_path / name, **CONTAINERS[name])
    path.write_bytes(path.read_bytes() + b"the camera's own notes")
    assert len(list(frames(path))) == 50


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.MTS"])
def test_a_hole_in_the_middle_is_damage(tmp_path, name):
    data = bytearray(film(path := tmp_path / name, draw=noise, **CONTAINERS[name]).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    path.write_bytes(data)
    with pytest.raises(InputError, match="is damaged"):
        list(frames(path))


@pytest.mark.parametrize("name", ["a.mkv", "a.webm", "a.flv"])
@pytest.mark.parametrize("first", [2, 20])  # FFmpeg reads the first frames as it opens a file
def test_frames_that_the_container_passes_over_are_damage(tmp_path, name, first):
    how = CONTAINERS[name] | {"encoder": {"g": "1"}, "muxer": {"cluster_size_limit": "1000"}}
    data = bytearray(film(path := tmp_path / name, draw=noise, **how).read_bytes())
    with av.open(path) as container:
        packets = list(container.demux())
    start, stop = packets[first].pos, packets[first + 4].pos
    data[start:stop] = bytes(stop - start)  # whole frames, so that no decoder sees a fault
    path.write_bytes(data)
    read = []
    with pytest.raises(InputError, match="its data is bad"):
        read.extend(frames(path))
    assert read[-1].time == pytest.approx(1.96)


def test_a_bad_frame_that_the_decoder_only_logs_is_damage(tmp_path):
    data = bytearray(film(path := tmp_path / "a.avi", codec="mjpeg", draw=noise).read_bytes())
    assert len(list(frames(path))) == 50
    with av.open(path) as container:
        packet = list(container.demux())[20]
    start = packet.pos + packet.size // 2
    data[start : start + 200] = b"\xff\0" * 100
    path.write_bytes(data)
    with pytest.raises(InputError, match="its data is bad"):
        list(frames(path))


def test_transparency_between_uneven_frames_is_no_hole(tmp_path):
    with av.open(tmp_path / "a.webm", "w") as container:
        video = container.add_stream("libvpx-vp9", 25, width=64, height=32, pix_fmt="yuva420p")
        for time in (0, 1, 9, 10, 30):
            frame = av.VideoFrame.from_ndarray(noise(time)[..., [0, 1, 2, 0]].copy(), "rgba")
            frame.pts = time
            container.mux(video.encode(frame))
        container.mux(video.encode())
    assert len(list(frames(tmp_path / "a.webm"))) == 5


@pytest.mark.parametrize("quarters", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_clip_is_upright(tmp_path, quarters, mirrored):
    data = bytearray(film(path := tmp_path / "a.mp4", [0]).read_bytes())
    a, b, c, d = [(1, 0, 0, 1), (0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)][quarters]
    a, c = (-a, -c) if mirrored else (a, c)
    matrix = [value << 16 for value in (a, b, 0, c, d, 0, 0, 0, 1 << 14)]
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, *matrix)
    path.write_bytes(data)
    (frame,) = frames(path)
    clockwise = np.rot90(picture(0), -quarters)
    assert_shows(frame, np.fliplr(clockwise) if mirrored else clockwise, 2)


@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (1, 2), (5, 1), (5, 2)])
def test_colours_follow_the_clips_own_matrix_and_range(tmp_path, colorspace, color_range):
    red, green, blue = colour = (200, 60, 30)
    kr, kb = (0.2126, 0.0722) if colorspace == 1 else (0.299, 0.114)
    y = kr * red + (1 - kr - kb) * green + kb * blue
    u, v = (blue - y) / (2 - 2 * kb), (red - y) / (2 - 2 * kr)
    if color_range == 1:
        y, u, v = 16 + y * 219 / 255, u * 224 / 255, v * 224 / 255
    planes = np.repeat(np.round([y, u + 128, v + 128]), [32, 8, 8]).astype(np.uint8)
    with av.open(tmp_path / "a.mp4", "w") as container:
        video = container.add_stream("h264", 25, width=32, height=32)
        video.codec_context.colorspace, video.codec_context.color_range = colorspace, color_range
        frame = av.VideoFrame.from_ndarray(planes[:, None].repeat(32, 1), "yuv420p")
        container.mux(video.encode(frame) + video.encode())
    (read,) = frames(tmp_path / "a.mp4")
    np.testing.assert_allclose(read[16, 16], colour, atol=3)


def test_names_and_tags_may_be_in_any_encoding(tmp_path):
    path = film(tmp_path / "a.mkv", [0, 40], prepare=lambda v: v.metadata.update(title="cafe"))
    odd = tmp_path / os.fsdecode(b"rtsp:caf\xe9 %03d.mkv")
    odd.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(list(frames(odd))) == 2


def animate(path, mode="RGB"):
    first, *rest = (Image.fromarray(picture(seed)).convert(mode) for seed in range(3))
    if mode == "RGBA":
        first.putpixel((0, 0), (0, 0, 0, 0))
    first.save(path, save_all=True, append_images=rest, duration=[100, 300, 50], lossless=True)
    return path


def assert_is_the_animation(path, mean_error=1e-9):
    read = list(frames(path))
    assert [frame.time for frame in read] == pytest.approx([0, 0.1, 0.4])
    for seed, frame in enumerate(read):
        assert_shows(frame, picture(seed), mean_error)


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_an_animation_gives_every_frame_at_its_time(tmp_path, name):
    assert_is_the_animation(animate(tmp_path / name))


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="Pillow lacks AVIF")
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_animated_avif_gives_its_colours_and_not_its_cover_or_alpha(tmp_path, mode):
    assert_is_the_animation(animate(tmp_path / "a.avif", mode), mean_error=2)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.gif", "RGB", {}),  # with no durations, Pillow writes GIF87a
        ("a.gif", "P", {"transparency": 0, "disposal": 2}),
        ("a.png", "RGB", {"icc_profile": b"profile"}),
        ("a.png", "1", {}),
        ("a.webp", "RGB", {"lossless": True}),
        ("a.tif", "RGB", {}),
    ],
)
def test_every_frame_is_as_pillow_shows_it_without_pyav(tmp_path, monkeypatch, name, mode, options):
    first, *rest = (Image.fromarray(picture(seed)).convert(mode) for seed in range(3))
    first.save(tmp_path / name, save_all=True, append_images=rest, **options)
    monkeypatch.setitem(sys.modules, "av", None)
    shown = ImageSequence.all_frames(Image.open(tmp_path / name), lambda x: x.convert("RGBA"))
    np.testing.assert_array_equal(list(frames(tmp_path / name)), np.array(shown)[..., :3])


def test_png_frames_with_a_colour_profile_do_not_crash_the_process(tmp_path):
    first, *rest = (Image.fromarray(picture(seed)) for seed in range(6))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    first.save(tmp_path / "a.mov", "PNG", save_all=True, append_images=rest, icc_profile=profile)
    program = "import sys, yolo_deploy; print(len(list(yolo_deploy.frames(sys.argv[1]))))"
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "a.mov"], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"6\n")


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_a_cut_animation_is_damaged(tmp_path, name):
    path = animate(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match="cannot read frame 2"):
        list(frames(path))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_still_image_is_read_as_an_image_without_pyav(tmp_path, monkeypatch, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(picture(0)).save(tmp_path / name, exif=exif)
    monkeypatch.setitem(sys.modules, "av", None)
    (frame,) = frames(tmp_path / name)
    np.testing.assert_array_equal(frame, read_picture(tmp_path / name))


def test_a_file_without_video_says_so(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        audio = container.add_stream("aac", 48_000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4800), np.float32), "fltp", "mono")
        silence.sample_rate = 48_000
        container.mux(audio.encode(silence) + audio.encode())
    with pytest.raises(InputError, match="holds no video"):
        next(frames(tmp_path / "a.mp4"))
