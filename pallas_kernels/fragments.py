fragments = None
