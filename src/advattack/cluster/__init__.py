"""Runs experiments as SLURM arrays, and reports the progress of any experiment. See docs/cluster.md."""
