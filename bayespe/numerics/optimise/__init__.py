"""Finds maxima."""
