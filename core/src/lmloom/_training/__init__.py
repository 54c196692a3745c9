"""The one training loop, and what it needs before its first step."""
