"""One file for each `space=`: what the vector of a search means."""
