"""Explains why a model from the Hugging Face Hub could not be loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from advattack.errors import AdvattackError, wrap_errors


@contextmanager
def wrap_hub_errors(model_name: str, library: str, fix: str) -> Iterator[None]:
    """Like `wrap_errors`, but report a cache miss in offline mode as such: the libraries blame the connection.

    Args:
        model_name: The name or directory that is being loaded.
        library: The library that loads it, for the message.
        fix: The advice for any other failure.
    """
    from huggingface_hub import constants

    is_local = model_name.startswith(("local-dir:", "/", ".", "~")) or Path(model_name).exists()
    with wrap_errors(f"Cannot load {model_name} with {library}", fix):
        try:
            yield
        except OSError as error:
            if is_local or not constants.HF_HUB_OFFLINE:
                raise
            raise AdvattackError(
                f"Cannot load {model_name}: its files are not in the cache {constants.HF_HUB_CACHE}, and "
                "HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE) forbids downloads. Check the name, then run once "
                "without that variable, or set HF_HOME to a directory whose cache has the model."
            ) from error
