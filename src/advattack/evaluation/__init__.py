"""Evaluation of models: paired tests of one model against another."""
