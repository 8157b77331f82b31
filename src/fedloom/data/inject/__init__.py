"""Plant faults, duplicates and canaries in a simulation's data."""
