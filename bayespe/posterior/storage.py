from_tree=stored_tree=write=None
