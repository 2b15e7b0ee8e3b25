"""Databases in a bucket or on a web server, behind a path that the rest of the store can use."""
