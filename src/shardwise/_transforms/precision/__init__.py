"""Mixed precision: casting arguments, and giving 16-bit weights fp32 shards."""
