"""Metrics, computed from counts that add up across clients."""
