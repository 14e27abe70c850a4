"""Maximum likelihood and the method of moments."""
