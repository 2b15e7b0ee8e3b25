"""A study turns rows into queries, and declares its readouts and its result tables."""
