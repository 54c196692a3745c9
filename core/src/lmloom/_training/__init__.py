"""The training loop, in trainer.py, and what it calls on."""
