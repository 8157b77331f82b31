"""Differential privacy: the noise, the accountant and the noised head."""
