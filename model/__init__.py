"""The only code that calls a model: loading, tokenising, sites, precision, runners and checks."""
