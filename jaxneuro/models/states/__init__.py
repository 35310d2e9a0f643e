"""Models in which the population is in one of a few discrete states in each bin."""
