"""Turn a file, a folder or a data frame into a table."""
