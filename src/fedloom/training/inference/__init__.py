"""Use a trained model: predict with it, score it on a file, and export it."""
