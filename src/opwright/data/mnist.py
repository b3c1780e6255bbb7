"""The handwritten digits of LeCun, Cortes and Burges, and other sets in the same four files."""

import hashlib
import os
from pathlib import Path

import numpy as np
import platformdirs

from opwright.data.datasets import TensorDataset
from opwright.data.idx import read_idx
from opwright.errors import ArgumentError
from opwright.files import replacing

_SOURCE = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
_TIMEOUT_SECONDS = 30


class MNIST(TensorDataset):
    """Items are a float32 image of shape (28, 28), from 0 to 1, and its int64 label."""

    def __init__(
        self, root: str | os.PathLike[str] | None = None, train: bool = True, download: bool = False
    ) -> None:
        if root is None:
            root = platformdirs.user_data_path("opwright") / "mnist"
        folder, part = Path(root).expanduser(), "train" if train else "t10k"
        if folder.is_file():
            raise ArgumentError(f"MNIST needs the folder of its files, but {folder} is a file.")
        images_path = _located(folder, f"{part}-images-idx3-ubyte", download)
        labels_path = _located(folder, f"{part}-labels-idx1-ubyte", download)
        images, labels = read_idx(images_path), read_idx(labels_path)
        if images.dtype != np.uint8 or images.shape[1:] != (28, 28):
            raise ArgumentError(
                f"MNIST needs uint8 images of 28 by 28 pixels, but {images_path} holds "
                f"{images.dtype} of shape {images.shape}. Other arrays can be read with read_idx."
            )
        if labels.dtype.kind not in "iu" or labels.shape != images.shape[:1]:
            raise ArgumentError(
                f"MNIST needs an integer label for each of its {len(images)} images, but "
                f"{labels_path} holds {labels.dtype} of shape {labels.shape}."
            )
        super().__init__(images / np.float32(255), labels.astype(np.int64))


def _located(root: Path, name: str, download: bool) -> Path:
    # The subfolders are torchvision's, seen from its root and from the set's own folder.
    for folder in (root, root / "MNIST" / "raw", root / "raw"):
        for spelling in (name, name.replace("-idx", ".idx")):
            for path in (folder / spelling, folder / f"{spelling}.gz"):
                if path.is_file():
                    return path
    path = root / f"{name}.gz"
    if not download:
        raise ArgumentError(
            f"MNIST found no {path.name}, packed or not, in {root}. Pass the folder that has it, "
            f"or download=True."
        )
    _download(path)
    return path


def _download(path: Path) -> None:
    # Imported here, since they bring in TLS and nothing else needs them.
    import http.client
    import urllib.error
    import urllib.request

    url, advice = _SOURCE + path.name, f"Try again, or put the file in {path.parent} yourself."
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            data = response.read()
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()  # It holds the connection.
        cause = "the connection was cut" if isinstance(error, http.client.IncompleteRead) else error
        raise ArgumentError(f"MNIST could not download {url}: {cause}. {advice}") from None
    if (found := hashlib.md5(data, usedforsecurity=False).hexdigest()) != _MD5[path.name]:
        raise ArgumentError(
            f"MNIST discarded {url}, whose MD5 checksum is {found} and not the published "
            f"{_MD5[path.name]}. {advice}"
        )
    with replacing(path) as draft:
        draft.write_bytes(data)
