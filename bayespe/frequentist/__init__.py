"""Classical estimators, and the comparison of rules by their risk."""
