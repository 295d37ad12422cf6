"""Data for the benchmarks, from `apt-get install bible-kjv dataset-fashion-mnist`."""

import gzip
import subprocess
from pathlib import Path

import numpy as np

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Images [n, 28, 28] in [0, 1] and their labels, for the split "train" or "t10k"."""

    def read(kind: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((FASHION_MNIST / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 28, 28).astype(np.float32) / 255
    return images, read("labels-idx1", 8).astype(np.int32)


def bible_characters() -> np.ndarray:
    """The King James Bible, as one index per character into its sorted alphabet."""
    text = subprocess.check_output(["bible", "-l1000", "Gen1:1-Rev22:21"])
    return np.unique(np.frombuffer(text, np.uint8), return_inverse=True)[1].astype(np.int32)
