"""Attacks on tables: `ctgan_smote` and `evade`. docs/tabular.md describes them."""
