"""Perturbations of real images: their definitions, ranges and renderers."""
