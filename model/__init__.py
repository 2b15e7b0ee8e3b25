"""The only package that calls a model: loading, tokenising, hooks, precision and runners."""
