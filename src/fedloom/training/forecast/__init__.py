"""Forecast the memory, the disk and the traffic that a run needs."""
