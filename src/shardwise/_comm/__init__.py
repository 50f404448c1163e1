"""Memory and messages. Nothing here knows about models."""
