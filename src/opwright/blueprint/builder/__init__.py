"""`Model`: building one from layers, and exporting, compiling or grafting it."""
