"""Running the jobs that fill result tables, and only those whose inputs have changed."""
