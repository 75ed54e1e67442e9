"""Object detectors, each behind its own preprocessing and postprocessing."""
