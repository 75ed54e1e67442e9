"""`advattack export --split`: failures as class directories, for a user's own training loop."""

import re
from collections.abc import Sequence
from pathlib import Path

from advattack.storage.failures import Failures

MAX_NAME_LENGTH = 50  # characters; a file system takes 255 bytes
_UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$')


def save_split(
    failures: Failures,
    source_hashes: Sequence[bytes],
    class_names: Sequence[str],
    fraction: float,
    target: Path,
    workers: int | str,
) -> int:
    """Write train/CLASS/ and val/CLASS/, with about `fraction` of the sources in val. With 0, there is no val.

    Each failure's split depends only on its entry in `source_hashes`, so it is the same in every export.
    """
    index, directories = failures.index, _get_directory_names(class_names)
    splits = ["val" if int.from_bytes(digest[:4]) / 2**32 < fraction else "train" for digest in source_hashes]
    files = [
        f"{split}/{directories[label]}/{Path(file).name}"
        for split, label, file in zip(splits, index["label"], index["file"], strict=True)
    ]
    # torchvision numbers the directories that it finds, so a missing one would shift every later label.
    for split in ("train", "val") if fraction else ("train",):
        for directory in directories:
            (target / split / directory).mkdir(parents=True)
    return Failures(index.assign(file=files, split=splits), failures.read).save(target, workers)


def _get_directory_names(class_names: Sequence[str]) -> list[str]:
    """Return the class names if they are valid file names in label order. Otherwise prefix each with its label."""
    safe = [_UNSAFE.sub("_", name[:MAX_NAME_LENGTH]) for name in class_names]
    if safe == sorted(class_names) and all(safe) and len({name.casefold() for name in safe}) == len(safe):
        return safe
    width = len(str(len(safe) - 1))
    return [f"{label:0{width}d}_{name}" for label, name in enumerate(safe)]
