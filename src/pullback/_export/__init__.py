"""`export`: programs that run without Python."""
