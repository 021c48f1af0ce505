"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017) from its IDX files. Nothing is downloaded."""

import gzip
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
MEAN, DEVIATION = 0.2860, 0.3530  # of the training pixels, scaled to [0, 1]


def load(split: str = "train", folder: str | Path | None = None) -> tuple[Tensor, Tensor]:
    """Standardised images (N, 1, 28, 28) and labels (N,) of the split "train" or "test".

    Args:
        folder: Holds the four IDX files, gzipped or plain. Default: that of Debian's
            `dataset-fashion-mnist`.
    """
    prefix = {"train": "train", "test": "t10k"}[split]
    folder = Path(folder or DEBIAN_FOLDER).expanduser()
    images = read_idx(folder / f"{prefix}-images-idx3-ubyte")
    labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte")
    if len(images) != len(labels):
        raise ValueError(f"{folder} holds {len(images)} images, but {len(labels)} labels.")
    return images[:, None].float().div_(255).sub_(MEAN).div_(DEVIATION), labels.long()


def read_idx(path: Path) -> Tensor:
    """The bytes in an IDX file, which lies at `path` or at `path.gz`."""
    zipped = path.with_name(f"{path.name}.gz")
    if not (path.exists() or zipped.exists()):
        raise FileNotFoundError(
            f"Found neither {path} nor {zipped.name}. Install Debian's dataset-fashion-mnist, or "
            "name a folder with the IDX files."
        )
    data = path.read_bytes() if path.exists() else gzip.decompress(zipped.read_bytes())
    if len(data) < 4 or data[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of unsigned bytes.")
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
    entries = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
    if entries.size != math.prod(shape):
        raise ValueError(f"{path} has {entries.size} entries for the shape {shape}. Copy it again.")
    return torch.from_numpy(entries.reshape(shape).copy())
