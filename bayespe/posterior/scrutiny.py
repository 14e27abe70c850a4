Conflict=Sensitivity=conflict=sensitivity=None
