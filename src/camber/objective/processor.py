"""What kind of CPU this is, where the fastest way depends on that."""

from functools import cache

import torch


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a", False))  # no Intel processor has it


@cache
def is_amd_with_avx512() -> bool:
    return _has_avx512() and _is_amd()


@cache
def is_intel_with_avx512() -> bool:
    return _has_avx512() and not _is_amd()
