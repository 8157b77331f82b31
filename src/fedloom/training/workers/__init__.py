"""Run a simulation on several processes: start and stop them, and say what each of them does."""
