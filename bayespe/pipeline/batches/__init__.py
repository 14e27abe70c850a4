"""Many data sets, on one machine or several."""
