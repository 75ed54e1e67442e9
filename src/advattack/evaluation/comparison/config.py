"""The compare.* settings."""

from advattack.settings import NonNegative, settings


@settings
class CompareOptions:
    """The relative increase in the odds of a failure, or in a count of failures, that is not a regression.

    Models that differ only in training seed do differ slightly, and enough cases would detect that.
    """

    clean_tolerance: NonNegative = 0.1
    search_tolerance: NonNegative | None = None  # by default the adapter's `default_tolerance`
