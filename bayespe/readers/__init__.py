"""Reads tables and draws from the files that people have."""
