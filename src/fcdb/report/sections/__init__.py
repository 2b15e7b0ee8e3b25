"""The report's sections, one to a file. Each has its words, its figures and its tables."""
