"""Classifier and generator wrappers, architectures, loaders, inference back ends and bundled weights."""
