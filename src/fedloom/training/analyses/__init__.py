"""The analyses of `fedloom analyze`. Those that need the clients' rows or a model load the simulation again."""
