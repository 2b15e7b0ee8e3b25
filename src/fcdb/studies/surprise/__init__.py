"""The study of whether a model responds to a false answer or only to an unlikely one."""
