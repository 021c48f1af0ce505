"""NCCL takes CUDA tensors alone. It also wants a GPU for each rank, so the group here has one."""

import pytest
import torch
import torch.distributed as dist

from tests import zoo
from tests.distributed.worker import compare


def test_everything_that_is_sent_is_on_the_gpu(tmp_path, device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    own = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0, device_id=own)
    try:
        for name in ("tied_table_and_positions", "targets_converted_inside_the_loss"):
            compare(zoo.make(name), (5, 0))
    finally:
        dist.destroy_process_group()
