"""Decides which misclassified images are valid adversarial examples. It takes image batches and knows no search."""
