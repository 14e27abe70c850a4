"""Ways to make a problem smaller or easier, each with its way back."""
