"""The catalogue: one plain PyMC file a model, each with a function ``model`` whose arguments are the data."""
