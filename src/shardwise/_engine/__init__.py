"""Units, the schedule that orders their traffic, and their place in autograd."""
