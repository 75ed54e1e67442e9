"""The algorithms behind `search=auto`, `search=square` and the check for masked gradients.

They evaluate 8-bit images only. Every decision and random draw for a row depends on that row alone.
"""
