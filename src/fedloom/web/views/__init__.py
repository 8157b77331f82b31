"""What each view of the dashboard is given."""
