"""Layers of a hierarchy: variables that can be integrated out, given the few above them."""
