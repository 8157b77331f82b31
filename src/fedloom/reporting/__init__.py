"""Put results and progress into sentences and tables."""
