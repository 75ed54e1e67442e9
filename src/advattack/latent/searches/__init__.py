"""One file for each `search=` of the latent family."""
