"""Compute the JSON that each view of the dashboard draws."""
