"""Arrays in, arrays out. Nothing here imports the rest of the library."""
