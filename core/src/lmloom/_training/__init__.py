"""Training: the loop is in trainer.py, and one turn of it in step.py."""
