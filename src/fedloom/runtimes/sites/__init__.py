"""The runtime of real sites: their kits, the link between them and the server, and each end of it."""
