"""Read the user's files, and partition their rows among clients and splits."""
