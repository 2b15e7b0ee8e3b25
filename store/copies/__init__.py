"""Copying an experiment from one database to another."""
