"""Make simulated clients from files."""
