"""The tables and shard names of a tabular output directory. `status` imports this, so it stays light."""

from advattack.storage import EVALUATIONS, ResultStore

ROWS, METRICS, CHANGES = "rows", "metrics", "changes"
_TABLES = (ROWS, METRICS, CHANGES, EVALUATIONS)


def format_shard_name(seed: int) -> str:
    """Return the file stem of the shards of `seed`."""
    return f"seed{seed:05d}-rows"


def get_finished_seeds(store: ResultStore) -> set[int]:
    """Return the seeds that have a shard in every table."""
    names = set.intersection(*({shard.stem for shard in store.list_shards(table)} for table in _TABLES))
    return {int(number) for name in names if (number := name[4:].partition("-")[0]).isdecimal()}
