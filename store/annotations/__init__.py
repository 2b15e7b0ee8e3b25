"""Adding and correcting the labels of queries, runs and tokens."""
