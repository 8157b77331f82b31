"""The public functions and the `Run` class, which `fedloom` itself exports. The packages below do the work."""
