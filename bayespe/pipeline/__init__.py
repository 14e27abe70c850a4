"""The one route from a model to a result, for one data set or many."""
