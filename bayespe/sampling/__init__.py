"""Samplers, their draws and their diagnostics."""
