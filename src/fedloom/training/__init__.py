"""Prepare, run, resume and fork a training run."""
