"""The Posterior, and the sources behind it."""
