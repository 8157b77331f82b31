"""Write and read a run folder: its records, checkpoints and journals."""
