"""Closed forms: the table of rules, and the posteriors that their sums give."""
