"""Marginal posteriors: the few operations that every source supplies, and that every loss is written against."""
