"""Count duplicates across parties by private set intersection (PSI)."""
