"""Hints for an unknown setting: the name that advattack uses for it, its group, or its correct spelling."""

from collections.abc import Collection

from advattack.errors import suggest_name

# For each setting, the names that other tools give it.
_SYNONYMS = {
    "chunk": ("batch_size", "batchsize", "batch", "bs", "chunk_size"),
    "batch": ("batch_size", "batchsize", "bs", "chunk"),
    "classifier": ("model", "model_name", "network", "net", "arch", "architecture", "victim"),
    "models": ("model", "classifier"),
    "weights": ("checkpoint", "ckpt", "state_dict"),
    "dataset": ("data",),
    "path": ("data_dir", "data_path", "image_dir", "root", "dir", "directory", "folder", "file"),
    "output": ("out", "out_dir", "outdir", "output_dir", "output_directory", "save_dir"),
    "workers": ("num_workers", "n_jobs", "jobs", "threads", "num_threads"),
    "device": ("gpu", "cuda"),
    "images": ("num_images", "n_images", "max_images", "limit"),
    "seeds": ("random_seed", "random_state"),
    "search": ("attack", "method", "algorithm"),
    "budget": ("queries", "max_queries"),
    "epsilon": ("eps",),
    "changes": ("perturbations", "transforms", "corruptions", "augmentations"),
    "learning_rate": ("lr",),
}


def suggest_setting(key: str, known_keys: Collection[str]) -> str:
    """Return a sentence that points from the unknown `key` to a valid setting.

    Args:
        key: The dotted name as typed, such as `batch_size` or `search.populaton`.
        known_keys: Dotted names of the valid settings in the group of `key` and in the groups around it.
    """
    group, separator, name = key.rpartition(".")
    prefix = group + separator
    siblings = [known for known in known_keys if known.rpartition(".")[0] == group]
    intended_names = [setting for setting, synonyms in _SYNONYMS.items() if name.casefold() in synonyms]
    for intended_name in [*intended_names, name]:
        for candidates in (siblings, known_keys):
            if matches := [known for known in candidates if known.rpartition(".")[2] == intended_name]:
                return f"Did you mean {' or '.join(matches)}?"
    if not siblings:
        return "It takes none."
    return suggest_name(name, [known.removeprefix(prefix) for known in siblings], prefix)
