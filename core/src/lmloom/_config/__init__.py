"""From what a user wrote to a checked `Spec` with every default filled in, and back."""
