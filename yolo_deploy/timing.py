"""Timing several calls fairly."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence

OnStep = Callable[[str, float], None]  # what is being done, and the share of it that is over


def interleave(
    calls: Sequence[Callable[[], object]],
    rounds: int,
    seconds: float = 0.0,
    turn_seconds: float = 0.0,
    *,
    pause_seconds: float = 0.0,
    enough: Callable[[float], bool] = lambda elapsed: False,
    on_round: Callable[[float], None] = lambda done: None,
) -> list[list[float]]:
    """Return each call's median seconds in each round.

    In a round, every call takes one turn, so heat and other load fall on all calls alike. The
    order is shuffled, because a runtime's threads and caches slow down the turn that follows.

    Args:
        calls: What to time.
        rounds: The least number of rounds.
        seconds: How long to go on for.
        turn_seconds: A turn repeats its call for this long, and makes it at least once.
        pause_seconds: A wait before each turn, in which the last runtime's threads stop spinning.
        enough: Given the seconds so far, says whether to stop before `seconds` are over.
        on_round: Called after each round with the share of the timing that is done.
    """
    medians: list[list[float]] = [[] for _ in calls]
    order, start, done = random.Random(0), time.perf_counter(), 0.0
    while done < 1:
        for index in order.sample(range(len(calls)), len(calls)):
            if pause_seconds:
                time.sleep(pause_seconds)
            medians[index].append(statistics.median(repeat(calls[index], turn_seconds)))
        elapsed = time.perf_counter() - start
        timed = 1 if elapsed >= seconds or enough(elapsed) else elapsed / seconds
        done = min(len(medians[0]) / rounds, timed)
        on_round(done)
    return medians


def repeat(call: Callable[[], object], seconds: float) -> list[float]:
    """Make a call once, and again until this time has passed. Return the seconds of each."""
    marks = [time.perf_counter()]
    while len(marks) == 1 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return [end - begin for begin, end in itertools.pairwise(marks)]
