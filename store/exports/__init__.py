"""Writing a selection of activations to files that other libraries read."""
