"""From a PyMC model to plain records. The only package that knows PyTensor graphs."""
