"""How images go on from the queue, counted in turns of the event loop and not in seconds."""

import asyncio
from collections import Counter

import pytest

from yolo_deploy.service import admission


async def turns_of_entry(images):
    queue, turn = admission.Queue(images), 0

    async def enter():
        async with queue.place():
            return turn

    entries = asyncio.gather(*(enter() for _ in range(images)))
    while not entries.done():
        turn += 1
        await asyncio.sleep(0)
    assert queue.depth == 0
    return Counter(entries.result())


@pytest.mark.parametrize("cores", [1, 2, 8])
def test_one_image_for_each_core_goes_on_in_a_turn(monkeypatch, cores):
    monkeypatch.setattr(admission, "usable_cores", lambda: cores)
    monkeypatch.setattr(admission, "HOLD_SECONDS", 60)
    assert max(asyncio.run(turns_of_entry(64)).values()) == cores


def test_images_that_have_waited_too_long_all_go_on(monkeypatch):
    monkeypatch.setattr(admission, "usable_cores", lambda: 1)
    monkeypatch.setattr(admission, "HOLD_SECONDS", 0)
    assert len(asyncio.run(turns_of_entry(64))) <= 2
