"""What makes shards act as plain tensors outside a forward or backward."""
