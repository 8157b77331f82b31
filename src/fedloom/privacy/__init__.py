"""Duplicate counts, secure sums and differential privacy. docs/how-to/privacy.md says who learns what."""
