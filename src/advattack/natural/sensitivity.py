"""The sensitivity analysis of a sample of the images: each perturbation alone, and lower strengths."""

import numpy as np
import pandas as pd

from advattack.natural.oracle import QueryResult
from advattack.natural.searching import Searcher, SearchResult
from advattack.natural.shards import ALONE, AT_RANDOM, SEARCHED

STRENGTH_FRACTIONS = (1.0, 0.75, 0.5, 0.25)  # of the run's strength


def analyze_sensitivity(
    searcher: Searcher, result: SearchResult, indices: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    """Return a row for each sample in `indices` and each test. `level` is a fraction of one range, or of all."""
    oracle, ranges, frames = searcher.oracle, searcher.oracle.space.ranges, []

    def add_rows(
        test: str, name: str, fraction: float, failed: np.ndarray, margins: np.ndarray | float
    ) -> None:
        drops = (searcher.clean_margins[indices] - margins).astype(np.float32)
        frames.append(
            pd.DataFrame(
                {
                    "image": indices,
                    "trial": test,
                    "change": name,
                    "level": fraction,
                    "failed": failed,
                    "fall": drops,
                }
            )
        )

    def query_constrained(candidates: np.ndarray) -> QueryResult:
        return oracle.query(indices, oracle.constrain_candidates(indices, candidates), "survey")

    for dimension in np.flatnonzero(~ranges.is_position):
        for end in (1.0,) if ranges.one_sided[dimension] else (-1.0, 1.0):
            candidates = np.zeros((len(indices), len(ranges.names)))
            candidates[:, dimension] = end
            queried = query_constrained(candidates)
            add_rows(ALONE, ranges.names[dimension], end, queried.failed, queried.margins)
    failed = result.failed
    image_indices, draw_indices = np.unique(oracle.image_indices[indices], return_inverse=True)
    for fraction in STRENGTH_FRACTIONS:
        queried = query_constrained(fraction * ranges.sample_uniform(rng, len(image_indices))[draw_indices])
        add_rows(AT_RANDOM, "", fraction, queried.failed, queried.margins)
        if fraction < 1:  # an image that withstood wider ranges is not searched in narrower ones
            has_failed = failed[indices]
            failed = searcher.find_failures(indices[has_failed], rng, "survey", fraction).failed
        add_rows(SEARCHED, "", fraction, failed[indices], np.nan)
    return pd.concat(frames, ignore_index=True)
