"""Forced-completion probing: the method of "How Transformers Reject Wrong Answers"."""
