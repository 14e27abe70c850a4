"""The log density and its gradient as fused, vectorised loops, for graphs that hold only listed operations."""
