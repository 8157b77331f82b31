"""Certificates, keys and the kits that hold them."""
