"""Norm-bounded attacks on the pixels of real test images, optionally inside a mask. See docs/pixel.md."""
