"""Checks of whole samplers: a suite with exact answers, and simulation-based calibration."""
