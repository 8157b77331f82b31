"""Federated training on real sites: their kits, the server's side of a run, and a site's side."""
