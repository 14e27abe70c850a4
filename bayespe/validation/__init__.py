"""Tests of draws and of samplers."""
