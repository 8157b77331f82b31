"""The tasks, one module each: how rows are encoded, and the loss, the metrics and the predictions."""
