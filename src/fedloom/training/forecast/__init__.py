"""Forecast the memory and the disk that a run needs."""
