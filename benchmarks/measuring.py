"""Time, peak memory and Markdown tables."""

import os
import time
from itertools import accumulate, chain

import torch


def seconds(call, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def fastest(calls, rounds, device):
    """The least time of each call. They take turns, so that noise hits all alike."""
    for call in calls.values():
        call()
    times = [{name: seconds(call, device) for name, call in calls.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in times) for name in calls}


def peak_bytes(call, device):
    """The most that PyTorch's allocator holds during the call, beyond what it held before."""
    if torch.device(device).type != "cpu":
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats()
        before = backend.memory_allocated()
        call()
        return backend.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop is logged
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)
