"""Capture: loading a model, tokenising, planning and writing its activations."""
