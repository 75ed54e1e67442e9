"""Image datasets and tables."""
