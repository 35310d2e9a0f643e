"""Linear-Gaussian chains, whose precision is block tridiagonal."""
