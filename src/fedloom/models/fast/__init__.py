"""The fast path: padding-free forward passes of common architectures."""
