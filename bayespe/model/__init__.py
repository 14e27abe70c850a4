"""Records read from a PyMC model: variables, factors, data, support and forward draws."""
