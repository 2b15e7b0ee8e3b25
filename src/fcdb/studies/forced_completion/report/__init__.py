"""The study's part of the report: its sections, tables, figures and findings."""
