"""Interventions: the one stage after ingest that returns to the model."""
