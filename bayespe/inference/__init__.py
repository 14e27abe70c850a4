"""Ways to a posterior: quadrature, modes, NUTS and evidence."""
