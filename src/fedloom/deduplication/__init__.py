"""`fedloom dedup`: the private count of duplicates on its own, with every party on this machine."""
