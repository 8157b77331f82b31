"""Summarise a run, and diagnose its clients, from its folder alone. Nothing here imports torch."""
