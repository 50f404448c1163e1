"""Optimizers whose steps need more than plain operations on shards: Muon, and bitsandbytes'."""
