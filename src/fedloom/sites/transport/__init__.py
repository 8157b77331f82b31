"""Carry requests and replies between the server and the sites."""
