"""Private set intersection, secure aggregation and differential privacy.

docs/how-to/privacy.md says who learns what.
"""
