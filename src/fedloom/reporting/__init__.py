"""Put results and progress into sentences and tables. Nothing here imports torch."""
