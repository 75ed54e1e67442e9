"""What natural runs and evaluations need for an `InstanceTask`, such as detection."""
