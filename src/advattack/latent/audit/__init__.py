"""Decides which misclassified images are valid adversarial examples. docs/audit.md gives the definitions."""
