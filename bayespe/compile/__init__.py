"""The density that nutpie calls, and its cache."""
