"""Searches of a conditional generator's latent space, and the audit of their adversarial examples."""
