"""Next-token distributions: each token's log-probability, and the KL between two models."""
