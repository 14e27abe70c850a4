"""The test of draws against an exact posterior."""
