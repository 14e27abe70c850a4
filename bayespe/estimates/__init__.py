"""From a solution or from draws to the law of any quantity."""
