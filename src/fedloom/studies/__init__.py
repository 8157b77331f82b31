"""Run a grid of training runs that a TOML file describes, and report it as tables and plots.

`command` is the entry point. It reads a `spec`, expands each `grid` into rows, turns the rows into `jobs` in a `queue`,
and has the `scheduler` run each job in a `worker` process. `report` writes the results after every job.
"""
