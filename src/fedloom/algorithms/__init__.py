"""The federated algorithms, with each one's client half and server half in one file."""
