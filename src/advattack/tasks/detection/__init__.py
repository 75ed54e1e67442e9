"""`task=detection`."""
