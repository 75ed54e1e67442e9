"""The lifecycle that the families share: configs, work units, resuming, auditing and summaries."""
