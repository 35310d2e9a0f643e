"""The Poisson linear dynamical system."""
