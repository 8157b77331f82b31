"""Inject faults, duplicates and canaries into a simulation's data."""
