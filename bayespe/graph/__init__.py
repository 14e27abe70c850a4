"""Our copy of a PyTensor graph: its nodes, their values, and what can be read from them."""
