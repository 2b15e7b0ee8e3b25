"""The `findings` table: a verdict and a few plain sentences on each of the study's questions."""
