"""Linear probes: their rows, folds, estimators, permutation tests and cross-validation."""
