"""Integrates log densities."""
