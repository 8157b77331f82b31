"""Serve the dashboard, and write a run's static HTML report. The page's TypeScript source is `ui/` in the repository.

`server` routes each request of the page to a method of `endpoints`, which calls a function in `views`.
"""
