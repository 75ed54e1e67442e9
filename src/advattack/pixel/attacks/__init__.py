"""One module for each attack. An attack perturbs images within given bounds; the grader decides its success."""
