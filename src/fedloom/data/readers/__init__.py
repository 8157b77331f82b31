"""Read a file, a folder or a data frame into columns of strings. Start at `detect.read_columns`."""
