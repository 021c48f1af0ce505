"""Optional tuning for CPUs. With `CAMBER_CPU_TUNING=0` in the environment, none of it runs."""

import os

import torch


def is_enabled(device: torch.device) -> bool:
    return device.type == "cpu" and os.environ.get("CAMBER_CPU_TUNING") != "0"
