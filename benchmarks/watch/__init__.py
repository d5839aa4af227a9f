"""A real TRL run, watched and diagnosed from outside."""
