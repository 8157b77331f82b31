"""Load a model, choose what trains, run it fast, and export it."""
