"""Sparse autoencoders: reading their files, and storing the features that they find."""
