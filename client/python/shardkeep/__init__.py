"""Checkpoint storage for distributed training."""
