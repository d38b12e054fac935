"""For a fine sweep: which points need a search of their own."""
