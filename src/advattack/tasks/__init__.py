"""What counts as a failure, for each kind of model output."""
