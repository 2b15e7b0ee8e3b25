"""Interventions on an experiment's model: activation patching, circuit finding and steering."""
