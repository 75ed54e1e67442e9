"""An evaluation's failures: for each image and group, the mildest one that the search found."""

from advattack.natural.failures import load_failures

__all__ = ["load_failures"]
