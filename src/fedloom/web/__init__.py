"""The dashboard: its server, and what each view is told. The page's own source is `ui/` in the repository."""
