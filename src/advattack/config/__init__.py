"""Composes overrides, keywords and YAML files into typed settings. No other package imports Hydra."""
