"""Times contenders in turn, so that drift in the machine's speed touches them all alike."""

import ctypes
import re
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import DEVICE


class OwnClock(float):
    """Seconds that a contender measured itself, returned in place of what it achieved."""


def seconds(call):
    start = time.perf_counter()
    result = call()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def resident_mib(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def with_peak_mib(call):
    """The call's result, and the most memory that it added: on the GPU, or to this process on Linux."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), round((torch.cuda.max_memory_allocated() - before) / 2**20)
    if sys.platform != "linux":
        return call(), None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's own high-water mark
    before = resident_mib()
    return call(), round(resident_mib("VmHWM") - before)


def race(contenders, rounds):
    """Each contender returns what it achieved, or a function that finds that out off the clock."""
    results = {name: {"ms": []} for name in contenders}
    for number in range(rounds):
        for name, call in contenders.items():
            elapsed, achieved = seconds(lambda call=call, number=number: call(number))
            elapsed, achieved = (achieved, None) if isinstance(achieved, OwnClock) else (elapsed, achieved)
            results[name]["ms"].append(round(1e3 * elapsed))
            if number == 0:
                results[name]["achieved"] = achieved() if callable(achieved) else achieved
    return results


def ratio(results, ours, peer):
    """How many times faster: the median over the rounds, with the least and the most."""
    if ours not in results or peer not in results:
        return ""
    ratios = np.array(results[peer]["ms"]) / results[ours]["ms"]
    return f"{np.median(ratios):.2f}" + f" ({ratios.min():.2f} to {ratios.max():.2f})" * (len(ratios) > 1)
