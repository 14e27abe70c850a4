"""Exact posteriors, by formula or by quadrature, and modes."""
