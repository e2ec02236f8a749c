"""20,000 calls from 8 threads on one Runner, a tenth of them bad.

    python -m benchmarks.soak MODEL RUNTIME [CALLS]

Fails on a wrong or mixed result, or if memory grows by 2% after the first tenth of the calls.
"""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import yolo_deploy
from benchmarks.common import photos
from yolo_deploy.measure.footprint import memory_mb

THREADS, CONF = 8, 0.05


def main(model: str, runtime: str, calls: str = "20000") -> None:
    runner = yolo_deploy.load(model, runtime=runtime, device="cpu")
    images = [np.asarray(photo) for photo in photos(23)]
    expected = [runner.predict(image, CONF) for image in images]
    assert len({found.xyxy.tobytes() for found in expected}) == len(images)  # so a mix-up shows
    bad = [(b"junk",), (images[0] / 255,), ("missing.jpg",), (images[0], float("nan")), (None,)]

    def call(number: int) -> str:
        if number % 10 == 0:
            try:
                runner.predict(*bad[number // 10 % len(bad)])
            except yolo_deploy.YoloDeployError:
                return "refused"
            return "wrong"
        found, wanted = (
            runner.predict(images[number % len(images)], CONF),
            expected[number % len(images)],
        )
        return "right" if found.to_dict() == wanted.to_dict() else "wrong"

    outcomes, memory = Counter(), []
    with ThreadPoolExecutor(THREADS) as pool:
        for numbers in np.array_split(np.arange(int(calls)), 10):
            shares = pool.map(
                lambda share: Counter(map(call, share)), np.array_split(numbers, THREADS)
            )
            outcomes += sum(shares, Counter())
            memory.append(memory_mb())
    growth = memory[-1] / memory[0] - 1
    print(f"{runtime}: {dict(outcomes)}; memory {growth:+.2%}")
    print("MB after each tenth:", *(f"{value:.1f}" for value in memory))
    sys.exit(outcomes["wrong"] > 0 or growth >= 0.02)


if __name__ == "__main__":
    main(*sys.argv[1:])
