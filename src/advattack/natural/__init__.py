"""`space=natural`: searches real images for natural perturbations that a model fails on."""
