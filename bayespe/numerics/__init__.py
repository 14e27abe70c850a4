"""Numerical methods that know nothing of models. Each handles many independent problems as one array."""
