"""Writes, resumes and reads result directories. docs/results.md describes the format."""

from advattack.storage.store import EVALUATIONS, FORMAT_VERSION, ResultStore

__all__ = ["EVALUATIONS", "FORMAT_VERSION", "ResultStore"]
