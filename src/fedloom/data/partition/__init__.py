"""Assign rows to clients and to splits."""
