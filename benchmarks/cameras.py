"""Four 720p H.264 streams on one Runner. The last goes down for a while, and comes back.

python -m benchmarks.cameras MODEL.onnx
"""

import http.server
import io
import itertools
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress

import av

import yolo_deploy
from benchmarks.common import photos

RATE, PHASE_SECONDS = 25, 6
PHASES = ("starting", "all up", "one down", "coming back", "all up again")


def seconds_of_video() -> list[list[bytes]]:
    """A pan over a photo in MPEG-TS: for each second, which starts at a key frame, its frames."""
    photo, file, cuts = photos(1)[0].resize((2200, 720)), io.BytesIO(), [0]
    with av.open(file, "w", "mpegts", {"flush_packets": "1"}) as container:
        tuning = {"g": str(RATE), "tune": "zerolatency", "preset": "ultrafast"}
        stream = container.add_stream("h264", RATE, tuning, width=1280, height=720)
        for step in range(RATE * (PHASE_SECONDS * len(PHASES) + 5)):
            frame = av.VideoFrame.from_image(photo.crop((step, 0, step + 1280, 720)))
            container.mux(stream.encode(frame))
            cuts.append(file.tell())
    data = file.getvalue()
    pieces = [data[start:end] for start, end in itertools.pairwise(cuts)]
    return [pieces[start : start + RATE] for start in range(0, len(pieces), RATE)]


def main(model: str) -> None:
    video, start = seconds_of_video(), time.perf_counter()

    def phase() -> int:
        return int((time.perf_counter() - start) / PHASE_SECONDS)

    class Camera(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            pass

        def is_down(self) -> bool:
            return self.path == "/4" and phase() == PHASES.index("one down")

        def do_GET(self) -> None:
            if self.is_down():
                return self.send_error(503)
            self.send_response(200)
            self.end_headers()
            second = int(time.perf_counter() - start)
            with suppress(OSError):
                for number, piece in enumerate(itertools.chain(*video[second:])):
                    time.sleep(max(start + second + number / RATE - time.perf_counter(), 0))
                    if self.is_down():
                        break
                    self.wfile.write(piece)
            return None

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Camera)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sources = {n: f"http://127.0.0.1:{server.server_port}/{n}" for n in range(1, 5)}
    counts = Counter()
    with yolo_deploy.load(model) as runner, closing(runner.stream_many(sources)) as stream:
        for number, _, _ in stream:
            if phase() == len(PHASES):
                break
            counts[phase(), number] += 1
        print(f"Results a second, of {RATE} frames. Batches: {runner.stats().batch_sizes}")
    for index, name in list(enumerate(PHASES))[1:]:
        print(f"{name}:", *(f"{counts[index, n] / PHASE_SECONDS:.1f}" for n in sources))


if __name__ == "__main__":
    main(sys.argv[1])
