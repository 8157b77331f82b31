"""A site's side of a run: its data, its policy and its report."""
