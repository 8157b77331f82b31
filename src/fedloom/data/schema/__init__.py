"""Infer a table's header, its columns' roles and the task."""
