"""The loop that times one engine's turn. It imports no engine, so a fresh process can use it."""

import time
from collections.abc import Callable
from itertools import pairwise


def laps(run: Callable[[], object], seconds: float) -> list[float]:
    """The time of each run in a turn of so many seconds, or of one run if that is longer."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        run()
        marks.append(time.perf_counter())
    return [after - before for before, after in pairwise(marks)]
