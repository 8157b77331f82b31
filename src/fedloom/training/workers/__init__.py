"""A simulation on several processes: their start and end, and what each of them runs."""
