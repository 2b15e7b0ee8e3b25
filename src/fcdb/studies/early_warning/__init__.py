"""The early-warning study: do a model's states show that its own answer is wrong?"""
