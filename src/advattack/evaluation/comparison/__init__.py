"""`advattack compare`: searches two models through their predictions alone, and tests the difference."""
