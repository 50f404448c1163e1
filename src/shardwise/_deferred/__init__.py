"""Recording what a constructor does to tensors, and replaying it for one tensor at a time."""
