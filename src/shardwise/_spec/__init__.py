"""How each weight is sharded, as plain values. Nothing here communicates."""
