"""Linear probes, with their folds, nulls and baselines."""
