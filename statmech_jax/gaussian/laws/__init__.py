"""`sm.average`, and the laws that it takes."""
