"""The report on latent searches: the audit's stage counts, the paper's tables and figures, and statistics."""

from advattack.latent.report.outline import build_report

__all__ = ["build_report"]
