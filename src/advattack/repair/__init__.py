"""`advattack repair`: adversarial fine-tuning, with a control that trains for the same time."""
