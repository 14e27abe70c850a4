"""Checks of a sampler over many runs: the suite, and calibration."""
