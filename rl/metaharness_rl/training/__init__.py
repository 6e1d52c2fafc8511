"""What runs inside a training process. Only this package imports TRL."""
