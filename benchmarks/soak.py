"""200,000 calls on one Runner, from threads and async tasks at once, some bad and some cancelled.

    python -m benchmarks.soak MODEL RUNTIME [CALLS]

Fails on a wrong or mixed result, or if memory grows by 2% after the first tenth of the calls.
tests/fixtures/format-1/swatches.onnx is a model small enough to take only minutes.
"""

import asyncio
import itertools
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import yolo_deploy
from benchmarks.common import photos
from yolo_deploy import Detections, InputError, Runner
from yolo_deploy.measure.footprint import memory_mb

THREADS, TASKS = 8, 32  # the threads make half of the calls, and the tasks the other half
CANCELLED_SHARE = 0.2  # of `submit` and `predict_async` calls, at a random moment
LONGEST_DELAY_SECONDS = 0.01
TOLERANCE = 1e-3  # a batch's sums may round otherwise than a lone image's


class Case(NamedTuple):
    arguments: dict[str, Any]
    expected: Detections | None  # None for a bad call


def make_cases(runner: Runner) -> list[Case]:
    """Good calls, no two with the same result so that a mix-up shows, and a tenth bad ones."""
    width, height = runner.metadata.input_size
    images = [np.asarray(photo.resize((width + 8, height + 4))) for photo in photos(23)]
    some_classes = range(0, len(runner.spec.names), 2)
    options = [{"conf": 0.05}, {"conf": 0.6}, {"conf": 0.01, "classes": some_classes}]
    cases: list[Case] = []
    for image, option in itertools.product(images, options):
        arguments = {"image": image, **option}
        found = runner.predict(**arguments)
        if not any(same(found, case.expected) for case in cases):
            cases.append(Case(arguments, found))
    assert len(cases) >= len(images), "this model cannot tell the photos apart"
    bad = [{"image": image} for image in (b"junk", images[0] / 255, "missing.jpg", None)]
    bad.append({"image": images[0], "conf": float("nan")})
    some_bad = itertools.islice(itertools.cycle(bad), max(len(bad), len(cases) // 9))
    return cases + [Case(arguments, None) for arguments in some_bad]


def same(first: Detections, second: Detections | None) -> bool:
    """Whether they hold the same rows. Scores that nearly tie may come in either order."""
    if second is None or len(first) != len(second):
        return False
    one, other = (
        np.column_stack([found.xyxy / max(found.image_size), found.confidence, found.class_id])
        for found in (first, second)
    )
    close = (np.abs(one[:, None] - other) <= TOLERANCE).all(axis=-1)
    return bool(close.any(axis=0).all() and close.any(axis=1).all())


def judge(case: Case, result: Callable[[], Detections], cancelling: bool = False) -> str:
    try:
        return "right" if same(result(), case.expected) else "wrong"
    except InputError:
        return "refused" if case.expected is None else "wrong"
    except (CancelledError, asyncio.CancelledError):
        return "cancelled" if cancelling else "wrong"


def call_from_a_thread(runner: Runner, case: Case) -> str:
    if random.random() < 0.5:
        return judge(case, lambda: runner.predict(**case.arguments))
    cancelling = random.random() < CANCELLED_SHARE

    def submit() -> Detections:
        future = runner.submit(**case.arguments)
        if cancelling:
            time.sleep(random.uniform(0, LONGEST_DELAY_SECONDS))
            future.cancel()
        return future.result()

    return judge(case, submit, cancelling)


async def call_from_a_task(runner: Runner, case: Case) -> str:
    task = asyncio.create_task(runner.predict_async(**case.arguments))
    if cancelling := random.random() < CANCELLED_SHARE:
        await asyncio.sleep(random.uniform(0, LONGEST_DELAY_SECONDS))
        task.cancel()
    await asyncio.wait([task])
    return judge(case, task.result, cancelling)


async def soak(runner: Runner, calls: int) -> tuple[Counter[str], list[float]]:
    """The calls' outcomes, and the memory after each tenth of them."""
    cases, outcomes, memory = make_cases(runner), Counter[str](), []

    def thread(count: int) -> Counter[str]:
        return Counter(call_from_a_thread(runner, random.choice(cases)) for _ in range(count))

    async def task(count: int) -> Counter[str]:
        return Counter([await call_from_a_task(runner, random.choice(cases)) for _ in range(count)])

    def shares(callers: int) -> list[int]:
        return [len(range(caller, calls // 20, callers)) for caller in range(callers)]

    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(10):
            threads = [asyncio.wrap_future(pool.submit(thread, n)) for n in shares(THREADS)]
            for counts in await asyncio.gather(*threads, *map(task, shares(TASKS))):
                outcomes += counts
            memory.append(memory_mb())
    return outcomes, memory


def main(model: str, runtime: str, calls: str = "200000") -> None:
    random.seed(0)
    with yolo_deploy.load(model, runtime=runtime, device="cpu") as runner:
        outcomes, memory = asyncio.run(soak(runner, int(calls)))
    growth = max(memory) / memory[0] - 1
    counts = (f"{outcomes[kind]:,} {kind}" for kind in ("right", "wrong", "refused", "cancelled"))
    print(f"{runtime}: {', '.join(counts)}; memory {growth:+.2%} at its highest")
    print("MB after each tenth:", *(f"{value:.1f}" for value in memory))
    sys.exit(outcomes["wrong"] > 0 or growth >= 0.02)


if __name__ == "__main__":
    main(*sys.argv[1:])
