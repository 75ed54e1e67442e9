"""Trains classifiers and generators from scratch: the bundled ones, and those for a user's images."""
