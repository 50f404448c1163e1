"""Process groups, transports and buffers. Nothing here knows about models."""
