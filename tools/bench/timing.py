"""How contenders take turns."""

import math
import time

from bench.workload import Contender

TURN_SECONDS = 0.03


def settle() -> None:
    """Waits until the last contender's idle threads have stopped spinning."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def take_turn(contender: Contender) -> float:
    """The least time of a call. Short calls repeat, so that their threads are awake."""
    settle()
    least, deadline = math.inf, time.perf_counter() + TURN_SECONDS
    while (begin := time.perf_counter()) < deadline:
        contender()
        least = min(least, time.perf_counter() - begin)
    return least
