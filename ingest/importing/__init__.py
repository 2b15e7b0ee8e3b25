"""Importing activations that another tool computed. Nothing here imports torch."""
