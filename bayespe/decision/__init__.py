"""Risk and minimax."""
