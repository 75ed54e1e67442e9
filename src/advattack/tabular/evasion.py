"""The search of `search=evade`, and its random control. All rows advance together, one batch per round."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from advattack.tabular.effects import EffectModel
from advattack.tabular.moves import NONE, Moves, RowEditor
from advattack.tabular.oracle import Oracle

RANDOM_BATCH_SIZE = 16  # queries for a row in a round of random search
BATCH_GROWTH = 0.2  # batch size as a fraction of the queries so far: each model call has overhead
BATCH_SIZE_RANGE = (2, 128)  # the smallest and the largest round
DRAWS_PER_QUERY = 4  # candidates drawn for each query
BEAM_WIDTH = 8  # candidates kept for a row
RESAMPLE_FRACTION = 0.15  # the fraction of swaps within the same feature group
JITTER_STD = 0.05  # noise on a candidate's expected loss, for exploration
SHRINK_BATCH_SIZES = (4, 8, 12)  # batch sizes of the search for a success with fewer changes


def evade(oracle: Oracle, rng: np.random.Generator) -> None:
    """Run a surrogate-guided beam search, then minimize the changes. The result is `oracle.best`."""
    effects = EffectModel(oracle.editor, oracle.width)
    _run_beam_search(
        oracle, effects, oracle.get_active_rows, oracle.width, _generate_batch_sizes(oracle.budget), rng
    )
    for width in range(oracle.width - 1, 0, -1):
        _prune_moves(oracle)
        _run_beam_search(
            oracle,
            effects,
            functools.partial(oracle.get_adversarial_rows, width + 1),
            width,
            SHRINK_BATCH_SIZES,
            rng,
        )
    _prune_moves(oracle)


def _generate_batch_sizes(budget: int) -> Iterator[int]:
    """Yield growing batch sizes, since small batches waste few queries on easy rows.

    They sum to twice `budget`, because some candidates are never queried.
    """
    offered = 0
    while offered < 2 * budget:
        offered += (batch_size := int(np.clip(offered * BATCH_GROWTH, *BATCH_SIZE_RANGE)))
        yield batch_size


def _run_beam_search(
    oracle: Oracle,
    effects: EffectModel,
    get_active_rows: Callable[[], np.ndarray],
    width: int,
    batch_sizes: Iterable[int],
    rng: np.random.Generator,
) -> None:
    """Search with up to `width` moves, one round for each of `batch_sizes`."""
    beam = _Beam(oracle, width)
    for batch_size in batch_sizes:
        if not len(rows := get_active_rows()):
            break
        ranked = _rank_moves(oracle.editor, effects.sample_effects(rows, rng))
        candidates, expected = _mutate_beam(effects, rows, beam, ranked, DRAWS_PER_QUERY * batch_size, rng)
        order = (expected + JITTER_STD * rng.standard_normal(expected.shape)).argsort(axis=1)
        candidates = np.take_along_axis(candidates, order[..., None], axis=1)
        greedy = _build_greedy_candidates(oracle.moves, ranked, width)
        transferred = _sample_successes(oracle, rows, batch_size // 2, width, rng)
        # Random candidates come last, for a row that has exhausted its beam's neighborhood.
        random_candidates = _sample_candidates(oracle.editor, rows, batch_size, width, rng)
        candidates = np.concatenate([greedy[:, None], transferred, candidates, random_candidates], axis=1)
        candidates, loss = oracle.query(rows, candidates, batch_size)
        beam.add(rows, candidates, loss)
        initial_loss = oracle.initial_loss[rows, None]
        effects.tell(rows, candidates, loss - initial_loss)


def search_randomly(oracle: Oracle, rng: np.random.Generator) -> None:
    """The control: sample the maximum number of feature groups, and their moves, uniformly."""
    for _ in range(2 * oracle.budget // RANDOM_BATCH_SIZE + 1):
        if not len(rows := oracle.get_active_rows()):
            break
        oracle.query(
            rows,
            _sample_candidates(oracle.editor, rows, DRAWS_PER_QUERY * RANDOM_BATCH_SIZE, oracle.width, rng),
            RANDOM_BATCH_SIZE,
        )
    _prune_moves(oracle)


def _sample_candidates(
    editor: RowEditor, rows: np.ndarray, count: int, width: int, rng: np.random.Generator
) -> np.ndarray:
    order = rng.random((len(rows), count, editor.allowed_counts.shape[1]), np.float32)
    feature_groups = (order + (editor.allowed_counts[rows, None] == 0)).argsort(axis=2)[..., :width]
    return editor.sample_moves(rows[:, None, None], feature_groups, rng)


class _Beam:
    """Each row's best candidates, best first. For diversity, each set of feature groups keeps only one."""

    def __init__(self, oracle: Oracle, width: int) -> None:
        self.candidates = np.full((oracle.count, BEAM_WIDTH, width), NONE)
        self.loss = oracle.initial_loss[:, None].repeat(BEAM_WIDTH, axis=1)
        keys = np.random.default_rng(0).integers(2**48, size=len(oracle.moves.options) + 1)
        self._group_keys = keys[oracle.moves.group_index]

    def add(self, rows: np.ndarray, candidates: np.ndarray, loss: np.ndarray) -> None:
        # New candidates come first, so that they win on a plateau.
        candidates = np.concatenate([candidates, self.candidates[rows]], axis=1)
        loss = np.concatenate([loss, self.loss[rows]], axis=1)
        keys, row_range = self._group_keys[candidates].sum(axis=2), np.arange(len(rows))[:, None]
        order = np.lexsort((loss, keys))
        sorted_keys, sorted_loss = keys[row_range, order], loss[row_range, order]
        is_duplicate = np.diff(sorted_keys, prepend=-1) == 0
        loss[row_range, order] = np.where(is_duplicate, np.inf, sorted_loss)
        top_indices = loss.argsort(axis=1, kind="stable")[:, :BEAM_WIDTH]
        self.candidates[rows] = candidates[row_range, top_indices]
        self.loss[rows] = loss[row_range, top_indices]


def _rank_moves(editor: RowEditor, effects: np.ndarray) -> np.ndarray:
    """Return the best move of each band, by ascending effect: shape (rows, bands)."""
    band = editor.moves.band
    starts = np.flatnonzero(np.diff(band, prepend=-1))
    band_minima = np.minimum.reduceat(effects, starts, axis=1)
    is_band_best: np.ndarray = (effects == band_minima[:, band]) & np.isfinite(effects)
    move_indices = np.where(is_band_best, np.arange(len(band)), NONE)
    best_moves = np.maximum.reduceat(move_indices, starts, axis=1)
    return np.take_along_axis(best_moves, band_minima.argsort(axis=1), axis=1)


def _build_greedy_candidates(moves: Moves, ranked: np.ndarray, width: int) -> np.ndarray:
    """Return the best move of each of the `width` best feature groups."""
    candidates = np.full((len(ranked), width), NONE)
    row_range = np.arange(len(ranked))
    feature_groups, free = moves.group_index[ranked], ranked != NONE
    for slot in range(width):
        first = free.argmax(axis=1)
        is_free, best_move = free[row_range, first], ranked[row_range, first]
        candidates[:, slot] = np.where(is_free, best_move, NONE)
        free &= feature_groups != feature_groups[row_range, first, None]
    return candidates


def _sample_successes(
    oracle: Oracle, rows: np.ndarray, count: int, width: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample other rows' successes, favoring costly ones: they hold interactions that the surrogate lacks."""
    donors = np.flatnonzero(oracle.is_adversarial & (oracle.best[:, width:] == NONE).all(axis=1))
    if not len(donors):
        return np.empty((len(rows), 0, width), int)
    weights = oracle.queries[donors] ** 2.0
    return oracle.best[rng.choice(donors, (len(rows), count), p=weights / weights.sum()), :width]


def _mutate_beam(
    effects: EffectModel,
    rows: np.ndarray,
    beam: _Beam,
    ranked: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return candidates one step from each row's beam, and their expected losses.

    A step adds a move, replaces one, or resamples its value.
    """
    shape, editor = (len(rows), count), effects.editor
    row_indices, group_of_move = np.broadcast_to(rows[:, None], shape), editor.moves.group_index

    def sample_log_uniform_rank(usable: np.ndarray) -> np.ndarray:
        upper_bound: np.ndarray = usable.sum(axis=1, keepdims=True) + 1
        ranks: np.ndarray = upper_bound ** rng.random(shape)
        return ranks.astype(int) - 1

    parent = row_indices, sample_log_uniform_rank(np.isfinite(beam.loss[rows]))
    candidates = beam.candidates[parent]
    move = np.take_along_axis(ranked, sample_log_uniform_rank(ranked != NONE), axis=1)
    used, width = (candidates != NONE).sum(axis=2), candidates.shape[2]
    slot = np.where(used < width, used, rng.integers(width, size=shape))
    same = group_of_move[candidates] == group_of_move[move][..., None]
    slot = np.where(same.any(axis=2), same.argmax(axis=2), slot)
    index = *np.indices(shape, sparse=True), slot
    replaced = candidates[index]
    is_resampled = (replaced != NONE) & (rng.random(shape) < RESAMPLE_FRACTION)
    move[is_resampled] = editor.sample_moves(
        row_indices[is_resampled], group_of_move[replaced[is_resampled]], rng
    )
    candidates[index] = move
    loss_with_move = beam.loss[parent] + effects.predict_effects(row_indices, move)
    return candidates, loss_with_move - effects.predict_effects(row_indices, replaced)


def _prune_moves(oracle: Oracle) -> None:
    """Revert the moves that an adversarial example does not need, while budget remains."""
    for used in range(oracle.width, 1, -1):
        if len(rows := oracle.get_adversarial_rows(used)):
            without_one = np.where(np.eye(used, oracle.width, dtype=bool), NONE, oracle.best[rows, None])
            oracle.query(rows, without_one, used)
